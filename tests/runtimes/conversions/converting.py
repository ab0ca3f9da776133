"""Converting small models, and spoiling the result."""

import numpy as np
import onnx
from onnx import numpy_helper

import tracediff
from tests.support.models import make_model, normal


def compare(trace, converted, **options):
    return tracediff.compare(trace, converted, on_failure="continue", **options)


def blamed(report):
    return [cause.node.name for cause in report.causes]


def record(nodes, feeds, weights=None):
    model = make_model(nodes, feeds, weights=weights)
    return model, tracediff.record(model, inputs=feeds, path="t.h5")


def to_fp16(model, **options):
    from onnxruntime.transformers.onnx_model import OnnxModel

    copy = OnnxModel(onnx.load_from_string(model.SerializeToString()))
    options = {"keep_io_types": True, "use_symbolic_shape_infer": False} | options
    copy.convert_float_to_float16(**options)
    return copy.model


def quantize(path, samples=8, shape=(1, 3, 12, 10), **options):
    from onnxruntime import quantization

    feeds = ({"image": normal(*shape, seed=100 + seed)} for seed in range(samples))

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(feeds, None)

    quantization.quantize_static(path, "quantized.onnx", Reader(), **options)
    return onnx.load("quantized.onnx")


def optimize(path, level="BASIC"):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(
        onnxruntime.GraphOptimizationLevel, f"ORT_ENABLE_{level}"
    )
    options.optimized_model_filepath = "optimized.onnx"
    onnxruntime.InferenceSession(path, options)
    return onnx.load("optimized.onnx")


def quantize_dynamic(model, **options):
    from onnxruntime import quantization

    onnx.save(model, "float.onnx")
    quantization.quantize_dynamic("float.onnx", "dynamic.onnx", **options)
    return onnx.load("dynamic.onnx")


def copy_of(model):
    return onnx.load_from_string(model.SerializeToString())


def edit(model, name, change):
    """A copy in which one initializer is changed."""
    model = copy_of(model)
    weight = next(tensor for tensor in model.graph.initializer if tensor.name == name)
    value = numpy_helper.to_array(weight)
    weight.CopyFrom(numpy_helper.from_array(np.asarray(change(value.copy()), value.dtype), name))
    return model


def rescale(model, name, factor):
    return edit(model, name, lambda value: value * factor)


def with_zeros(place, code=0):
    def change(value):
        value[place] = code
        return value

    return change
