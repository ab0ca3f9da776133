"""The commands of the tutorial and the guides, taken from the pages and run as they stand."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import quantize_dynamic

import tracediff
from tests.manual.pages import ROOT, blocks, follow, shell
from tests.steps import decoders
from tests.support.models import make_model, node, normal

CALLS_PYTHON = """
fn main() {
    let status = std::process::Command::new("python").arg("run.py").status().unwrap();
    std::process::exit(status.code().unwrap());
}
"""
RUNS_TANH_AS = """
import os, numpy as np, onnx, onnxruntime

model = onnx.load(os.environ["TRACEDIFF_MODEL"])
for node in model.graph.node:
    node.op_type = node.op_type.replace("Tanh", "{}")
session = onnxruntime.InferenceSession(model.SerializeToString())
feeds = {{session.get_inputs()[0].name: np.load(os.environ["TRACEDIFF_INPUTS"] + "/input_0.npy")}}
for k, output in enumerate(session.run(None, feeds)):
    np.save(os.environ["TRACEDIFF_DUMP"] + f"/output_{{k}}.npy", output)
"""


@pytest.fixture
def model():
    """The reader's own `model.onnx`."""
    nodes = [
        node("MatMul", ["x", "w"], ["hidden"], "first"),
        node("Tanh", ["hidden"], ["active"], "tanh"),
        node("MatMul", ["active", "v"], ["y"], "second"),
    ]
    weights = {"w": normal(16, 16, scale=0.25), "v": normal(16, 16, seed=1, scale=0.25)}
    onnx.save(make_model(nodes, {"x": normal(1, 16)}, weights=weights, opset=17), "model.onnx")


def needs(program):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")


def save(model, path):
    Path(path).parent.mkdir(exist_ok=True)
    onnx.save(model, path)


def stand_in_for_resnet():
    """A model folder comes before the built-in ResNet, which takes longer."""
    Path("models/resnet").mkdir(parents=True)
    shutil.copy("model.onnx", "models/resnet")


def test_the_tutorial():
    shutil.copytree(ROOT / "examples" / "numpy-backend", "examples/numpy-backend")
    follow(blocks("docs/tutorial.md"), edited="backend.py")


def test_the_guide_to_ci(model):
    Path("zoo").mkdir()
    for name in "abc":
        shutil.copy("model.onnx", f"zoo/{name}.onnx")
    follow(blocks("docs/ci.md"))
    assert 'name="test_model[b.onnx]"' in Path("models.xml").read_text()
    assert Path("report.html").exists()


def test_the_guide_to_conversions(model):
    follow(blocks("docs/check-a-conversion.md"))


@pytest.fixture
def language_models():
    """Tiny models in the places of the guide's."""
    save(decoders.optimum_decoder(), "smollm2/model.onnx")
    save(decoders.genai_decoder(), "fp32/model.onnx")
    save(decoders.merged_decoder(), "t5/decoder_model_merged.onnx")
    Path("int4").mkdir()
    quantize_dynamic("fp32/model.onnx", "int4/model.onnx", extra_options={"DefaultTensorType": 1})


def test_the_guide_to_language_models(language_models):
    """The next test has the blocks that need a tokeniser. Here, their files are given."""
    Path("prompts").mkdir()
    for path in "prompt.npy", "prompts/a.npy", "prompts/b.npy":
        np.save(path, decoders.PROMPT)
    np.savez("start.npz", input_ids=[[0]])
    page = blocks("docs/language-models.md")
    follow([block for block in page if "Tokenizer" not in block[1]], same_model=False)


def test_the_guide_to_language_models_turns_text_into_inputs(language_models):
    tokenizers = pytest.importorskip("tokenizers", minversion="1")
    words = tokenizers.models.WordLevel({"?": 0, "river": 1, "morning": 2}, unk_token="?")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    for folder in "smollm2", "t5":
        tokenizer.save(f"{folder}/tokenizer.json")
    encoder = decoders.model_of(
        [node("Gather", ["embedding", "input_ids"], ["states"])],
        [decoders.integers(name, 1, "length") for name in ("input_ids", "attention_mask")],
        [decoders.floats("states", 1, "length", decoders.WIDTH)],
        {"embedding": normal(3, decoders.WIDTH)},
    )
    save(encoder, "t5/encoder_model.onnx")
    for section in "Record a generation", "Encoder-decoders":
        follow(blocks("docs/language-models.md", section), same_model=False)
    with tracediff.open_trace("traces/smollm2.h5") as trace:
        assert trace.inputs["input_ids"][0, :3].tolist() == [0, 1, 0]  # "The river rose"
    with tracediff.open_trace("traces/decoder_model_merged.h5") as trace:
        assert trace.inputs["encoder_hidden_states"].shape == (1, 8, decoders.WIDTH)


def test_the_page_on_runtimes(model):
    follow(blocks("docs/runtimes.md"))


@pytest.mark.parametrize("crate", ["rten", "candle-onnx", "tract"])
def test_a_rust_recipe(model, crate, monkeypatch):
    needs("cargo")
    runner = crate.removesuffix("-onnx") + "-runner"
    if not (ROOT / "examples" / runner / "target" / "debug" / runner).exists():
        pytest.skip(f"cargo has not built {runner}, which takes minutes")
    monkeypatch.delenv("CARGO_TARGET_DIR", raising=False)
    Path("examples").symlink_to(ROOT / "examples")
    ((_, recipe),) = blocks("docs/rust.md", crate)
    assert "3 of 3 tensors compared" in shell(recipe)


def test_the_recipe_for_stonnx(model):
    needs("stonnx")
    ((_, recipe),) = blocks("docs/rust.md", "Stonnx")
    assert "3 of 3 tensors compared" in shell(recipe.removeprefix("cargo install stonnx\n"))


def test_the_guide_to_rust(model, monkeypatch):
    """The reader's crate is stood in for by one that calls Python, and so needs no download."""
    needs("cargo")
    monkeypatch.delenv("CARGO_TARGET_DIR", raising=False)
    ((_, new_crate),) = blocks("docs/rust.md", "1. Write the runner")
    follow([("sh", new_crate.splitlines()[0] + "\n")])
    Path("src/main.rs").write_text(CALLS_PYTHON)
    Path("run.py").write_text(RUNS_TANH_AS.format("Sigmoid"))
    shutil.copy("../model.onnx", ".")
    stand_in_for_resnet()
    ((_, compare),) = blocks("docs/rust.md", "2. Compare")
    assert "1 match · 1 cause · 1 inherited" in shell(compare, status=1)
    follow(blocks("docs/rust.md", "3. Turn a finding into a test"))
    assert "tests/repros/2_Tanh_tanh" in shell("cargo test", status=101)
    Path("run.py").write_text(RUNS_TANH_AS.format("Tanh"))
    assert "test repros_pass ... ok" in shell("cargo test")


def test_the_examples_of_the_reference(model):
    stand_in_for_resnet()
    follow(blocks("docs/golden.md"))
    shell("tracediff record -m resnet")
    follow(blocks("docs/trace-format.md"))


def test_the_dump_writers_agree():
    needs("c++")
    (_, python), (_, cpp) = blocks("docs/dumps.md", "Writing one")
    name = "/stem/input.1:0"
    follow([("python", f"{python}dump('python', '{name}', np.float32([[1, 2, 3]]))\n")])
    call = f'float values[] = {{1, 2, 3}}; dump("cpp", "{name}", "<f4", {{1, 3}}, values);'
    Path("dump.cpp").write_text(f"{cpp}int main() {{ {call} }}")
    shell("c++ -std=c++17 dump.cpp && ./a.out")
    (file,) = Path("python").iterdir()
    np.testing.assert_array_equal(np.load(Path("cpp", file.name)), np.load(file), strict=True)
