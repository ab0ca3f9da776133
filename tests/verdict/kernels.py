"""Kernels that take a shortcut, and single nodes to judge them on."""

import ml_dtypes
import numpy as np

import tracediff
from tests.support.models import make_model, node

TYPES = {"float32": np.float32, "fp16": np.float16, "bf16": ml_dtypes.bfloat16}
TEXTBOOK_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)
INTEGER_POINTS = (0, 1, -1, 2, -2, 3, -3)


class Single:
    """One node whose first input is fed, and whose others are weights."""

    def __init__(self, op, x, *weights, outputs=("y",), **attributes):
        stored = {f"w{at}": value for at, value in enumerate(weights)}
        nodes = [node(op, ["x", *stored], list(outputs), **attributes)]
        self.trace = tracediff.record(make_model(nodes, {"x": x}, weights=stored), {"x": x})
        self.right = np.array(self.trace[outputs[0]])

    def report(self, actual, **flags):
        return tracediff.compare(self.trace, {"y": np.asarray(actual, self.right.dtype)}, **flags)

    def status(self, actual, **flags):
        return self.report(actual, **flags).exit_status

    def with_one_off(self, amount, at=None):
        actual = self.right.copy()
        actual.flat[actual.size // 3 if at is None else at] += amount
        return actual


def accepting(report):
    """The keywords for the words that a report offers."""
    pairs = list(zip(report.accept[::2], report.accept[1::2], strict=True))
    allow = [value for flag, value in pairs if flag == "--allow"]
    return {"precision": dict(pairs).get("--precision"), "allow": allow}


def rounded(values, kind):
    return np.asarray(values).astype(TYPES[kind]).astype(np.float32)


def truncated(values, kept_bits):
    bits = np.array(values, np.float32).view(np.uint32)
    return (bits & ~np.uint32((1 << 23 - kept_bits) - 1)).view(np.float32)


def winograd(x, weight, points):
    """A 3x3 convolution with a padding of 1, by Toom-Cook on these points and infinity."""
    size = len(points) + 1
    tile = size - 2

    def evaluation(degree):
        rows = [[point**power for power in range(degree)] for point in points]
        return np.array([*rows, [0] * (degree - 1) + [1]], np.float64)

    back, forth, inward = evaluation(tile).T, evaluation(3), np.linalg.inv(evaluation(size)).T
    back, inward = back.astype(np.float32), inward.astype(np.float32)
    kernels = (forth @ weight @ forth.T).astype(np.float32)
    padded = np.pad(x[0], ((0, 0), (1, 1), (1, 1)))
    result = np.zeros((1, len(weight), *x.shape[2:]), np.float32)
    for row in range(0, x.shape[2], tile):
        for column in range(0, x.shape[3], tile):
            patch = inward @ padded[:, row : row + size, column : column + size] @ inward.T
            summed = np.cumsum(kernels * patch, axis=1, dtype=np.float32)[:, -1]
            result[0, :, row : row + tile, column : column + tile] = back @ summed @ back.T
    return result


def strassen(a, b):
    (a11, a12), (a21, a22) = (np.hsplit(half, 2) for half in np.vsplit(a, 2))
    (b11, b12), (b21, b22) = (np.hsplit(half, 2) for half in np.vsplit(b, 2))
    m1, m2, m3 = (a11 + a22) @ (b11 + b22), (a21 + a22) @ b11, a11 @ (b12 - b22)
    m4, m5 = a22 @ (b21 - b11), (a11 + a12) @ b22
    m6, m7 = (a21 - a11) @ (b11 + b12), (a12 - a22) @ (b21 + b22)
    return np.block([[m1 + m4 - m5 + m7, m3 + m5], [m2 + m4, m1 - m2 + m3 + m6]])


def pade_tanh(x):
    """Lambert's continued fraction, cut after seven terms."""
    x = np.clip(x, -5, 5).astype(np.float64)
    tail = np.full_like(x, 13)
    for odd in range(11, 0, -2):
        tail = odd + x * x / tail
    return np.clip(x / tail, -1, 1)


def summed_in_fp16(a, b):
    return np.cumsum(a.astype("f2")[:, :, None] * b.astype("f2"), axis=1, dtype="f2")[:, -1]


def in_int8(x, block):
    blocks = x.reshape(len(x), -1, block)
    steps = np.abs(blocks).max(-1, keepdims=True) / 127
    return (np.rint(blocks / steps) * steps).reshape(x.shape)
