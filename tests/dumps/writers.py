"""Dumps as backends write them. Each writer takes a folder, tensors and their case."""

import io
import re
import zipfile
from pathlib import PurePosixPath
from urllib.parse import quote

import h5py
import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from safetensors.numpy import save_file

from tests.support.backend import write_dump


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def npy(value):
    stream = io.BytesIO()
    np.save(stream, value)
    return stream.getvalue()


def files(folder, tensors, file_name, encode=npy):
    for name, value in tensors.items():
        put(folder / file_name(name), encode(value))
    return folder


def quoted(extension):
    return lambda name: quote(name, safe="") + extension


def nhwc(value):
    return np.ascontiguousarray(value.transpose(0, 2, 3, 1)) if value.ndim == 4 else value


def as_text(value, form="%g", separator="\t"):
    rows = value.reshape(-1, value.shape[-1] if value.ndim else 1)
    return "".join("".join(form % number + separator for number in row) + "\n" for row in rows)


def by_node(tensors, case, name_of):
    return {
        name_of(node.name, index): tensors[name]
        for node in case.model.graph.node
        for index, name in enumerate(node.output)
        if name in tensors
    }


def fused(tensors, case):
    """As MNN and tract do, file what follows a Conv or an Add under that node's name."""
    tensors, starts = dict(tensors), {}
    for node in case.model.graph.node:
        if node.op_type in ("Conv", "Add"):
            starts[node.output[0]] = node.output[0]
        elif node.op_type in ("BatchNormalization", "Relu", "Tanh") and node.input[0] in starts:
            start = starts[node.output[0]] = starts[node.input[0]]
            tensors[start] = tensors.pop(node.output[0])
    return tensors


def stonnx_name(name):
    return PurePosixPath(name.replace("/", "_")).with_suffix(".npy")


def own(folder, tensors, case):
    return write_dump(folder, tensors)


def plain_script(folder, tensors, case):
    return files(folder, tensors, lambda name: name.replace("/", "_") + ".npy")


def sub_folders(folder, tensors, case):
    return files(folder, tensors, lambda name: name.lstrip("/") + ".npy")


def indexed(folder, tensors, case):
    order = list(tensors)
    return files(folder, tensors, lambda n: f"{order.index(n):03}_{n.replace('/', '_')}.npy")


def ndarray_npy(folder, tensors, case):
    """Transposed arrays are in Fortran's order, and older members lack `.npy`."""
    with zipfile.ZipFile(put(folder / "dump.npz", b""), "w") as archive:
        for name, value in tensors.items():
            archive.writestr(name, npy(np.array(value, order="F")))
    return folder / "dump.npz"


def candle_bytes(value):
    value = value.view(np.uint8) if value.dtype == bool else value
    shape = "".join(f"{size}," for size in value.shape)
    header = f"{{'descr': '<{value.dtype.str[1:]}', 'fortran_order': False, 'shape': ({shape}), }}"
    header += " " * (-(len(header) + 11) % 16) + "\n"
    return b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header.encode() + value.tobytes()


def candle_npy(folder, tensors, case):
    return files(folder, tensors, quoted(".npy"), candle_bytes)


def safetensors(folder, tensors, case):
    stored = {n: v.view(np.uint8) if v.dtype == bool else v for n, v in tensors.items()}
    save_file(stored, put(folder / "dump.safetensors", b""))
    return folder / "dump.safetensors"


def npz_in_a_folder(folder, tensors, case):
    np.savez(put(folder / "tensors.npz", b""), **tensors)
    put(folder / "config.json", '{"threads": 4}')
    return folder


def npz_each(folder, tensors, case):
    for name, value in tensors.items():
        np.savez(put(folder / quoted(".npz")(name), b""), value)
    return folder


def tract_cli(folder, tensors, case):
    steps = by_node(tensors, case, lambda name, index: f"{name}:{index}" if index else name)
    steps |= case.feeds | {"/head/MatMul.ab": np.zeros(3)}
    turns = {f"turn_0/{name}": value for name, value in steps.items()}
    np.savez_compressed(put(folder / "steps.npz", b""), **turns)
    return folder / "steps.npz"


def onnxruntime_debug(folder, tensors, case):
    for name, value in (tensors | case.feeds).items():
        proto = numpy_helper.from_array(value, name)
        onnx.save_tensor(
            proto, put(folder / f"{re.sub('[^A-Za-z0-9]', '_', name)}.tensorproto", "")
        )
    return folder


def hdf5(folder, tensors, case):
    with h5py.File(put(folder / "dump.h5", b""), "w") as file:
        for name, value in tensors.items():
            file.create_dataset(name, data=value, compression="gzip" if value.ndim else None)
    return folder / "dump.h5"


def polygraphy_runners(path, runners):
    comparator = pytest.importorskip("polygraphy.comparator")
    results = comparator.RunResults()
    for runner, tensors in runners.items():
        results.append((runner, [comparator.IterationResult(tensors, 1.0, runner)]))
    results.save(str(put(path, b"")))
    return path


def polygraphy(folder, tensors, case):
    return polygraphy_runners(folder / "results.json", {"trt": tensors, "onnxrt": case.right})


def _float32_nhwc(value):
    return nhwc(value).astype(np.float32).tobytes()


def snpe(folder, tensors, case):
    put(folder / "SNPEDiag_0.log", b"\0\1")
    return files(folder, tensors, lambda name: f"Result_0/{name}.raw", _float32_nhwc)


def qnn(folder, tensors, case):
    def file_name(name):
        return "Result_0/" + re.sub(r"[/.:]|^(?=\d)", "_", name) + ".raw"

    return files(folder, tensors, file_name, _float32_nhwc)


def raw(folder, tensors, case):
    return files(folder, tensors, quoted(".bin"), np.ndarray.tobytes)


def mnn(folder, tensors, case):
    named = by_node(tensors, case, lambda name, index: f"{name.replace('/', '_')}_{index}")
    return files(folder, named, str, as_text)


def rknn(folder, tensors, case):
    stems = {name: re.sub("[/.]", "_", name) + "-rs" for name in tensors}
    rows = "".join(f"{name:<50} {stem}.txt\n" for name, stem in stems.items())
    put(folder / "map_name_to_file.txt", f"{'layer_name':<50}file_name\n{'-' * 70}\n{rows}")
    files(folder, tensors, lambda name: f"simulator/{stems[name]}.npy")
    return files(folder, tensors, lambda name: f"simulator/{stems[name]}.txt", as_text)


def rknn_text(folder, tensors, case):
    def encode(value):
        return as_text(value.reshape(-1, 1), "%.6f", "")

    return files(folder, tensors, lambda name: re.sub("[/.]", "_", name) + ".txt", encode)


WRITERS = [
    *(own, plain_script, sub_folders, indexed, ndarray_npy, candle_npy, safetensors),
    *(npz_in_a_folder, npz_each, tract_cli, onnxruntime_debug, hdf5, polygraphy),
    *(snpe, qnn, raw, mnn, rknn, rknn_text),
]
