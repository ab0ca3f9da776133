//! Loads a model in candle-onnx, runs it on `input_K.npy` and writes `output_K.npy`.

use std::{collections::HashMap, env, error::Error};

use candle_core::Tensor;

fn main() {
    if let Err(error) = run() {
        eprintln!("{error}");
        std::process::exit(1);
    }
}

fn run() -> Result<(), Box<dyn Error>> {
    let model = candle_onnx::read_file(env::var("TRACEDIFF_MODEL")?)?;
    let (inputs, dump) = (env::var("TRACEDIFF_INPUTS")?, env::var("TRACEDIFF_DUMP")?);
    let graph = model.graph.as_ref().ok_or("the model has no graph")?;
    // Old models list their weights among their inputs.
    let is_weight = |name: &str| graph.initializer.iter().any(|weight| weight.name == name);
    let mut feeds = HashMap::new();
    for (k, input) in graph.input.iter().filter(|input| !is_weight(&input.name)).enumerate() {
        feeds.insert(input.name.clone(), Tensor::read_npy(format!("{inputs}/input_{k}.npy"))?);
    }
    let outputs = candle_onnx::simple_eval(&model, feeds)?;
    for (k, output) in graph.output.iter().enumerate() {
        outputs[&output.name].write_npy(format!("{dump}/output_{k}.npy"))?;
    }
    Ok(())
}
