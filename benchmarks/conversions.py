"""How good the advice on a conversion is, by ablation on text that the advice has not seen.

    python -m benchmarks.conversions MODEL.onnx TOKENIZER.json --keep 3

The model is quantised to dynamic int8 and ranked on one text. It is then quantised again with
the first nodes of the ranking left out, and run in onnxruntime on other texts. Needs tokenizers
0.22.
"""

import argparse
import logging
import os
import tempfile
from pathlib import Path

import numpy as np
from scipy.special import log_softmax
from tokenizers import Tokenizer

import tracediff

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime
from onnxruntime.quantization import quantize_dynamic

RANKED_ON = (
    "The harbour was quiet before dawn. Two fishermen mended their nets on the pier, and talked "
    "about the price of diesel and the storm that was expected on Friday."
)
HELD_OUT = (
    "Photosynthesis turns light into chemical energy. The plant takes in carbon dioxide through "
    "its leaves and water through its roots, and gives off oxygen as a by-product.",
    "To make the sauce, melt the butter in a small pan, stir in the flour, and add the milk a "
    "little at a time. Keep stirring until it thickens, then season with salt and pepper.",
    "The council voted on Tuesday to close the old bridge to cars. Residents had complained for "
    "years about the noise, while shop owners fear that they will lose customers.",
    "A hash table stores each key in a bucket that is chosen by a hash function, so that looking "
    "up a value takes constant time on average, however many keys there are.",
)


def feeds_for(session: onnxruntime.InferenceSession, tokens: list[int]) -> dict[str, np.ndarray]:
    ids = np.array([tokens])
    known = {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        "token_type_ids": np.zeros_like(ids),
        "position_ids": np.arange(ids.size)[None],
    }
    # Any other input is a cache, which starts empty.
    return {
        value.name: known[value.name]
        if value.name in known
        else np.zeros((1, value.shape[1], 0, value.shape[3]), np.float32)
        for value in session.get_inputs()
    }


def outputs(path: Path, texts: list[list[int]]) -> np.ndarray:
    """The first output, one row a token."""
    session = onnxruntime.InferenceSession(path)
    name = session.get_outputs()[0].name
    return np.concatenate([session.run([name], feeds_for(session, text))[0][0] for text in texts])


def described(expected: np.ndarray, actual: np.ndarray, is_logits: bool) -> str:
    if not is_logits:
        return f"{np.linalg.norm(actual - expected) / np.linalg.norm(expected):.1%} off"
    ours, theirs = log_softmax(expected, -1), log_softmax(actual, -1)
    divergence = (np.exp(ours) * (ours - theirs)).sum(-1).mean()
    return f"KL {divergence:.2f}, top-1 {np.mean(ours.argmax(-1) == theirs.argmax(-1)):.0%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("tokenizer")
    parser.add_argument("--keep", type=int, default=3)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    tokenizer = Tokenizer.from_file(arguments.tokenizer)
    tokenizer.no_padding()
    texts = [tokenizer.encode(text).ids for text in HELD_OUT]
    expected = outputs(arguments.model, texts)
    inputs = feeds_for(
        onnxruntime.InferenceSession(arguments.model), tokenizer.encode(RANKED_ON).ids
    )
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "int8.onnx")
        quantize_dynamic(arguments.model, path)
        report = tracediff.compare(arguments.model, path, "continue", inputs=inputs)
        print(report, end="\n\n")
        is_logits = report.drift[0].kl is not None
        print(f"on {len(expected)} held-out tokens")
        print(f"none kept: {described(expected, outputs(path, texts), is_logits)}")
        first = [tensor.node.name for tensor in report.ranking[: arguments.keep]]
        for label, kept in (
            ("the first of the ranking", first),
            ("the keep list", report.keep_float32),
        ):
            quantize_dynamic(arguments.model, path, nodes_to_exclude=kept)
            print(f"{label} ({len(kept)}): {described(expected, outputs(path, texts), is_logits)}")


if __name__ == "__main__":
    main()
