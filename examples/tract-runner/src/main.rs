//! Loads a model in tract, runs it on `input_K.npy` and writes `output_K.bin`.

use std::{env, fs::File};
use tract_onnx::prelude::*;

fn main() -> TractResult<()> {
    let mut model = tract_onnx::onnx().model_for_path(env::var("TRACEDIFF_MODEL")?)?;
    let (inputs, dump) = (env::var("TRACEDIFF_INPUTS")?, env::var("TRACEDIFF_DUMP")?);
    let mut feeds = tvec![];
    for k in 0..model.inputs.len() {
        let file = npyz::NpyFile::new(File::open(format!("{inputs}/input_{k}.npy"))?)?;
        let shape: Vec<usize> = file.shape().iter().map(|&size| size as usize).collect();
        let tensor = match file.dtype().descr().as_str() {
            "'<i8'" => Tensor::from_shape(&shape, &file.into_vec::<i64>()?)?,
            "'|b1'" => Tensor::from_shape(&shape, &file.into_vec::<bool>()?)?,
            _ => Tensor::from_shape(&shape, &file.into_vec::<f32>()?)?,
        };
        model.set_input_fact(k, InferenceFact::dt_shape_from_tensor(&tensor))?;
        feeds.push(tensor.into());
    }
    for (k, output) in model
        .into_optimized()?
        .into_runnable()?
        .run(feeds)?
        .iter()
        .enumerate()
    {
        // Shapes have a symbolic integer type of tract's own.
        let own = output.datum_type();
        let plain = output.cast_to_dt(if own == DatumType::TDim {
            DatumType::I64
        } else {
            own
        })?;
        std::fs::write(format!("{dump}/output_{k}.bin"), plain.as_bytes())?;
    }
    Ok(())
}
