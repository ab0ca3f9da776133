"""The commands of the tutorial and the guides, taken from the pages and run as they stand."""

import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import quantize_dynamic

from tests.manual.pages import ROOT, blocks, follow, shell
from tests.steps import decoders
from tests.support.models import make_model, node, normal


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


def built(name):
    """The target folder of a runner in examples/, which CI builds before the tests."""
    target = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "examples" / name / "target"))
    if not (target / "debug" / name).exists():
        pytest.skip(f"cargo has not built {name}")
    return target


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


def test_the_guide_to_language_models():
    """On tiny decoders, with tokens in place of the text that a tokeniser would read."""
    for path, decoder in {
        "smollm2/model.onnx": decoders.optimum_decoder(),
        "fp32/model.onnx": decoders.genai_decoder(),
        "t5/decoder_model_merged.onnx": decoders.merged_decoder(),
    }.items():
        Path(path).parent.mkdir()
        onnx.save(decoder, path)
    Path("int4").mkdir()
    quantize_dynamic("fp32/model.onnx", "int4/model.onnx", extra_options={"DefaultTensorType": 1})
    Path("prompts").mkdir()
    for path in "prompt.npy", "prompts/a.npy", "prompts/b.npy":
        np.save(path, decoders.PROMPT)
    np.savez("start.npz", input_ids=[[0]])
    page = blocks("docs/language-models.md")
    follow([block for block in page if "Tokenizer" not in block[1]], same_model=False)


def test_a_runtime_of_ones_own(model):
    follow(blocks("docs/runtimes.md"))


@pytest.mark.parametrize("crate", ["rten", "candle-onnx"])
def test_a_rust_recipe(model, crate):
    name = crate.removesuffix("-onnx") + "-runner"
    target = built(name)
    Path("examples", name).mkdir(parents=True)
    Path("examples", name, "target").symlink_to(target)
    ((_, recipe),) = blocks("docs/rust.md", crate)
    build, compare = recipe.splitlines()
    assert (ROOT / build.removeprefix("cargo build --manifest-path ")).is_file()
    assert "3 of 3 tensors compared" in shell(compare)


def test_the_guide_to_rust(model):
    """rten's runner stands for the one that the reader builds."""
    Path("target/release").mkdir(parents=True)
    Path("target/release/runner").symlink_to(built("rten-runner") / "debug" / "rten-runner")
    # A model folder comes before the built-in ResNet, which takes a debug build long.
    Path("models/resnet").mkdir(parents=True)
    Path("model.onnx").rename("models/resnet/model.onnx")
    for section in "2. Compare", "3. Turn a finding into a test":
        (_, commands), *_ = blocks("docs/rust.md", section)
        shell(commands.removeprefix("cargo build --release\n"))


def test_the_examples_of_the_reference(model):
    Path("models/resnet").mkdir(parents=True)
    shutil.copy("model.onnx", "models/resnet")
    follow(blocks("docs/golden.md"))
    shell("tracediff record -m resnet")
    follow(blocks("docs/trace-format.md"))
