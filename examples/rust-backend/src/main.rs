//! A small ONNX backend: runs the exported ResNet-18 and dumps every tensor for tracediff.

mod dump;
mod onnx;
mod ops;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use ops::Bug;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const USAGE: &str = "usage: rust-backend [--bug [pads|epsilon|bias]]...";

/// Each bug's name, and the one node that it is planted in.
const BUGS: [(&str, &str, Bug); 3] = [
    ("pads", "layer2_0/conv1", Bug::Pads),
    ("epsilon", "layer3_1/bn1", Bug::Epsilon),
    ("bias", "fc", Bug::Bias),
];

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run() -> Result<()> {
    let bugs = chosen_bugs()?;
    let model = path_from("TRACEDIFF_MODEL", "models/resnet/model.onnx");
    let inputs = path_from("TRACEDIFF_INPUTS", "models/resnet/test_data_set_0");

    let graph = read(&model, onnx::read_model)?;
    let mut tensors = graph.weights;
    for (position, name) in graph.inputs.into_iter().enumerate() {
        let path = inputs.join(format!("input_{position}.pb"));
        tensors.insert(name, read(&path, onnx::read_tensor)?.1);
    }

    let dump = dump::Dump::from_env_or("outputs/resnet")?;
    for node in &graph.nodes {
        let inputs: Option<Vec<_>> = node.inputs.iter().map(|name| tensors.get(name)).collect();
        let inputs = inputs.ok_or_else(|| format!("{}: an input is missing", node.name))?;
        let bug = bugs.iter().find(|bug| bug.0 == node.name).map(|bug| bug.1);
        let output = ops::run(node, &inputs, bug).map_err(|e| format!("{}: {e}", node.name))?;
        dump.write(&node.outputs[0], &output.shape, &output.data)?;
        tensors.insert(node.outputs[0].clone(), output);
    }
    Ok(())
}

/// The bugs that the command line asks for, each with its node. A bare `--bug` is the first.
fn chosen_bugs() -> Result<Vec<(&'static str, Bug)>> {
    let mut bugs = Vec::new();
    let mut arguments = std::env::args().skip(1).peekable();
    while let Some(flag) = arguments.next() {
        let name = arguments.next_if(|next| next != "--bug");
        let name = name.as_deref().unwrap_or(BUGS[0].0);
        match BUGS.iter().find(|bug| bug.0 == name) {
            Some(&(_, node, bug)) if flag == "--bug" => bugs.push((node, bug)),
            _ => return Err(USAGE.into()),
        }
    }
    Ok(bugs)
}

fn path_from(variable: &str, default: &str) -> PathBuf {
    std::env::var_os(variable).map_or_else(|| default.into(), PathBuf::from)
}

fn read<T>(path: &Path, parse: fn(&[u8]) -> Result<T>) -> Result<T> {
    let parsed = std::fs::read(path)
        .map_err(Into::into)
        .and_then(|bytes| parse(&bytes));
    let remedy = "Write it with `tracediff record -m resnet && tracediff export`.";
    parsed.map_err(|error| format!("cannot read {}: {error}. {remedy}", path.display()).into())
}
