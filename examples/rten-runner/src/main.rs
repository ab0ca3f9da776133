//! Loads a model in rten, runs it on `input_K.npy` and writes `output_K.npy`.

use std::{env, error::Error, fs::File, io::BufReader, io::BufWriter};

use npyz::{AutoSerialize, NpyFile, WriteOptions, WriterBuilder};
use rten::{Model, Value};
use rten_tensor::{prelude::*, Tensor};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() {
    if let Err(error) = run() {
        eprintln!("{error}");
        std::process::exit(1);
    }
}

fn run() -> Result<()> {
    let model = Model::load_file(env::var("TRACEDIFF_MODEL")?)?;
    let (inputs, dump) = (env::var("TRACEDIFF_INPUTS")?, env::var("TRACEDIFF_DUMP")?);
    let mut feeds = Vec::new();
    for (k, id) in model.input_ids().iter().enumerate() {
        feeds.push((*id, read(&format!("{inputs}/input_{k}.npy"))?.into()));
    }
    for (k, output) in model.run(feeds, model.output_ids(), None)?.iter().enumerate() {
        let path = format!("{dump}/output_{k}.npy");
        match output {
            Value::FloatTensor(tensor) => write(&path, tensor)?,
            Value::Int32Tensor(tensor) => write(&path, tensor)?,
            Value::Int8Tensor(tensor) => write(&path, tensor)?,
            Value::UInt8Tensor(tensor) => write(&path, tensor)?,
            _ => {} // A sequence is left out.
        }
    }
    Ok(())
}

/// rten holds int64 and bool in int32, and float64 in float32.
fn read(path: &str) -> Result<Value> {
    let file = NpyFile::new(BufReader::new(File::open(path)?))?;
    let shape: Vec<usize> = file.shape().iter().map(|&size| size as usize).collect();
    macro_rules! tensor {
        ($stored:ty, $convert:expr) => {
            Tensor::from_data(&shape, file.into_vec::<$stored>()?).map($convert).into()
        };
    }
    Ok(match file.dtype().descr().trim_matches('\'') {
        "<f4" => tensor!(f32, |&x| x),
        "<f8" => tensor!(f64, |&x| x as f32),
        "<i4" => tensor!(i32, |&x| x),
        "<i8" => tensor!(i64, |&x| x.clamp(i32::MIN.into(), i32::MAX.into()) as i32),
        "|b1" => tensor!(bool, |&x| x as i32),
        "|i1" => tensor!(i8, |&x| x),
        "|u1" => tensor!(u8, |&x| x),
        other => return Err(format!("rten has no tensors of type {other}").into()),
    })
}

fn write<T: AutoSerialize + Copy>(path: &str, tensor: &Tensor<T>) -> Result<()> {
    let shape: Vec<u64> = tensor.shape().iter().map(|&size| size as u64).collect();
    let file = BufWriter::new(File::create(path)?);
    let mut npy = WriteOptions::new().default_dtype().shape(&shape).writer(file).begin_nd()?;
    npy.extend(tensor.to_vec())?;
    Ok(npy.finish()?)
}
