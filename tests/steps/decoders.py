"""Tiny decoders in the forms that exporters give them, and a host that generates with them."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from tests.support.backend import write_dump
from tests.support.models import node, normal

VOCABULARY, HEADS, HEAD_SIZE, LAYERS = 40, 2, 16, 2
WIDTH = HEADS * HEAD_SIZE
PROMPT = np.array([[3, 17, 8]])
CACHES = [f"{layer}.{kind}" for layer in range(LAYERS) for kind in ("key", "value")]


def floats(name, *dims):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, dims)


def integers(name, *dims):
    return helper.make_tensor_value_info(name, TensorProto.INT64, dims)


def model_of(nodes, inputs, outputs, weights):
    tensors = [numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items()]
    graph = helper.make_graph(nodes, "decoder", inputs, outputs, tensors)
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def _weights():
    weights = {"embedding": normal(VOCABULARY, WIDTH), "head": normal(WIDTH, VOCABULARY, seed=1)}
    for seed, name in enumerate(f"w{kind}{layer}" for layer in range(LAYERS) for kind in "qkv"):
        weights[name] = normal(WIDTH, WIDTH, seed=seed + 2, scale=0.15)
    return weights | {"split": [0, 0, HEADS, HEAD_SIZE], "join": [0, 0, WIDTH]}


def _heads(source, weight, name):
    return [
        node("MatMul", [source, weight], [f"{name}_flat"]),
        node("Reshape", [f"{name}_flat", "split"], [f"{name}_split"]),
        node("Transpose", [f"{name}_split"], [name], perm=[0, 2, 1, 3]),
    ]


def _attention(source, weight, key, value, name, bias=None):
    scores = f"{name}_masked" if bias else f"{name}_scores"
    return [
        *_heads(source, weight, f"{name}_q"),
        node("Transpose", [key], [f"{name}_kt"], perm=[0, 1, 3, 2]),
        node("MatMul", [f"{name}_q", f"{name}_kt"], [f"{name}_scores"]),
        *([node("Add", [f"{name}_scores", bias], [scores])] if bias else []),
        node("Softmax", [scores], [f"{name}_weights"]),
        node("MatMul", [f"{name}_weights", value], [f"{name}_mixed"]),
        node("Transpose", [f"{name}_mixed"], [f"{name}_rows"], perm=[0, 2, 1, 3]),
        node("Reshape", [f"{name}_rows", "join"], [f"{name}_joined"]),
        node("Add", [source, f"{name}_joined"], [name]),
    ]


def optimum_decoder(**changed):
    """With a mask, positions and a cache that Concat extends. Keywords replace weights."""
    weights = _weights() | {"places": normal(64, WIDTH, seed=20), "one": 1, "axes": [1, 3]}
    weights |= {"rows": [1, 2], "zero": np.float32(0), "hidden": np.float32(-1e9)} | changed
    nodes = [
        node("Gather", ["embedding", "input_ids"], ["words"]),
        node("Gather", ["places", "position_ids"], ["placed"]),
        node("Add", ["words", "placed"], ["x0"]),
        node("CumSum", ["attention_mask", "one"], ["counts"]),
        node("Sub", ["counts", "one"], ["columns_flat"]),
        node("Unsqueeze", ["columns_flat", "rows"], ["columns"]),
        node("Unsqueeze", ["position_ids", "axes"], ["positions"]),
        node("LessOrEqual", ["columns", "positions"], ["visible"]),
        node("Where", ["visible", "zero", "hidden"], ["bias"]),
    ]
    for layer in range(LAYERS):
        for kind in "key", "value":
            cache = f"{layer}.{kind}"
            nodes += _heads(f"x{layer}", f"w{kind[0]}{layer}", f"{kind}{layer}")
            joined = [f"past_key_values.{cache}", f"{kind}{layer}"]
            nodes.append(node("Concat", joined, [f"present.{cache}"], axis=2))
        caches = f"present.{layer}.key", f"present.{layer}.value"
        nodes += _attention(f"x{layer}", f"wq{layer}", *caches, f"x{layer + 1}", "bias")
    nodes.append(node("MatMul", [f"x{LAYERS}", "head"], ["logits"]))
    total = "past_sequence_length + sequence_length"
    inputs = [
        integers("input_ids", "batch_size", "sequence_length"),
        integers("attention_mask", "batch_size", total),
        integers("position_ids", "batch_size", "sequence_length"),
        *_caches("past_key_values", "past_sequence_length", HEAD_SIZE),
    ]
    return model_of(nodes, inputs, [_logits(), *_caches("present", total, HEAD_SIZE)], weights)


def _logits():
    return floats("logits", "batch_size", "sequence_length", VOCABULARY)


def _caches(prefix, length, head_size):
    return [floats(f"{prefix}.{c}", "batch_size", HEADS, length, head_size) for c in CACHES]


def genai_decoder():
    """GroupQueryAttention, with lengths worked out from the mask, and a head size left open."""
    nodes = [
        node("Gather", ["embedding", "input_ids"], ["x0"]),
        node("ReduceSum", ["attention_mask", "axes"], ["lengths"], keepdims=0),
        node("Sub", ["lengths", "one"], ["last"]),
        node("Cast", ["last"], ["seqlens_k"], to=TensorProto.INT32),
        node("Shape", ["attention_mask"], ["mask_shape"]),
        node("Gather", ["mask_shape", "one"], ["mask_length"]),
        node("Cast", ["mask_length"], ["total"], to=TensorProto.INT32),
    ]
    for n in range(LAYERS):
        nodes += [node("MatMul", [f"x{n}", f"w{kind}{n}"], [f"{kind}{n}"]) for kind in "qkv"]
        past = [f"past_key_values.{n}.key", f"past_key_values.{n}.value"]
        nodes += [
            node(
                "GroupQueryAttention",
                [f"q{n}", f"k{n}", f"v{n}", *past, "seqlens_k", "total"],
                [f"mixed{n}", f"present.{n}.key", f"present.{n}.value"],
                domain="com.microsoft",
                num_heads=HEADS,
                kv_num_heads=HEADS,
            ),
            node("Add", [f"x{n}", f"mixed{n}"], [f"x{n + 1}"]),
        ]
    nodes.append(node("MatMul", [f"x{LAYERS}", "head"], ["logits"]))
    inputs = [
        integers("input_ids", "batch_size", "sequence_length"),
        integers("attention_mask", "batch_size", "total_sequence_length"),
        *_caches("past_key_values", "past_sequence_length", "kv_cache_dim"),
    ]
    outputs = [_logits(), *_caches("present", "total_sequence_length", "kv_cache_dim")]
    return model_of(nodes, inputs, outputs, _weights() | {"one": 1, "axes": [1]})


def merged_decoder():
    """An If on `use_cache_branch`. Only its first step gives the encoder's cache."""
    caches = [f"0.{part}.{kind}" for part in ("decoder", "encoder") for kind in ("key", "value")]

    def branch(p, has_past):
        nodes = [node("Gather", ["embedding", "input_ids"], [f"{p}x"])]
        for kind in "key", "value":
            nodes += _heads(f"{p}x", f"w{kind[0]}0", f"{p}{kind}")
            past = [f"past_key_values.0.decoder.{kind}"] * has_past
            nodes.append(node("Concat", [*past, f"{p}{kind}"], [f"{p}0.decoder.{kind}"], axis=2))
            if has_past:
                empty = numpy_helper.from_array(np.zeros((0, HEADS, 1, HEAD_SIZE), np.float32))
                nodes.append(node("Constant", [], [f"{p}0.encoder.{kind}"], value=empty))
            else:
                nodes += _heads("encoder_hidden_states", f"w{kind[0]}1", f"{p}0.encoder.{kind}")
        nodes += _attention(f"{p}x", "wq0", p + caches[0], p + caches[1], f"{p}own")
        source = "past_key_values." if has_past else p
        nodes += _attention(f"{p}own", "wq1", source + caches[2], source + caches[3], f"{p}cross")
        nodes.append(node("MatMul", [f"{p}cross", "head"], [f"{p}logits"]))
        names = [p + name for name in ("logits", *caches)]
        outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names]
        return helper.make_graph(nodes, p, [], outputs)

    def declared(prefix, own_length):
        lengths = [own_length] * 2 + ["encoder_sequence_length"] * 2
        return [
            floats(f"{prefix}.{cache}", "batch_size", HEADS, length, HEAD_SIZE)
            for cache, length in zip(caches, lengths, strict=True)
        ]

    outputs = [_logits(), *declared("present", "past_decoder_sequence_length + 1")]
    inputs = [
        integers("input_ids", "batch_size", "sequence_length"),
        floats("encoder_hidden_states", "batch_size", "encoder_sequence_length", WIDTH),
        *declared("past_key_values", "past_decoder_sequence_length"),
        helper.make_tensor_value_info("use_cache_branch", TensorProto.BOOL, [1]),
    ]
    branches = {"then_branch": branch("later_", True), "else_branch": branch("first_", False)}
    choice = node("If", ["use_cache_branch"], [o.name for o in outputs], name="if", **branches)
    return model_of([choice], inputs, outputs, _weights())


def audio_stream(state_in="state", state_out="stateN"):
    """A recurrent cell that takes one chunk a run."""
    nodes = [
        node("MatMul", ["chunk", "w"], ["heard"]),
        node("MatMul", [state_in, "r"], ["recalled"]),
        node("Add", ["heard", "recalled"], ["sum"]),
        node("Tanh", ["sum"], [state_out]),
        node("ReduceMean", [state_out], ["speech"]),
    ]
    inputs = [floats("chunk", 1, 12), floats(state_in, 1, 8)]
    weights = {"w": normal(12, 8, scale=0.3), "r": normal(8, 8, seed=1, scale=0.3)}
    return model_of(nodes, inputs, [floats("speech", 1, 1), floats(state_out, 1, 8)], weights)


def load(model, exposed=False):
    """onnxruntime, as a function from feeds to the outputs or to every tensor."""
    onnxruntime = pytest.importorskip("onnxruntime")
    model = (
        onnx.load(model)
        if isinstance(model, str)
        else onnx.ModelProto.FromString(model.SerializeToString())
    )
    made = [name for each in model.graph.node for name in each.output] if exposed else []
    present = {output.name for output in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=n) for n in made if n not in present)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(None, feeds), strict=True))


def generate(model, feeds, steps, slip=None, exposed=True):
    """Each step's inputs and tensors. `slip(step, feeds, last_step)` may change a step's feeds."""
    run, made = load(model, exposed), []
    for step in range(steps):
        if slip and step:
            slip(step, feeds, made[-1])
        made.append(feeds | run(feeds))
        last, feeds = made[-1], dict(feeds)
        feeds["input_ids"] = last["logits"][:, -1:].argmax(-1)
        for name in feeds:
            present = name.replace("past_key_values", "present")
            if present != name and last[present].size:
                feeds[name] = last[present].copy()
            elif name == "attention_mask":
                feeds[name] = np.pad(last[name], ((0, 0), (0, 1)), constant_values=1)
            elif name == "position_ids":
                feeds[name] = last[name][:, -1:] + 1
            elif name == "use_cache_branch":
                feeds[name] = np.array([True])
    return made


def write_steps(folder, steps, name="step_{}", first=0):
    for number, tensors in enumerate(steps, first):
        write_dump(folder / name.format(number), tensors)
    return folder
