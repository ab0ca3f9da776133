"""Small graphs, and the two sides of a line."""

import numpy as np
import pytest

import tracediff
from tests.support.models import make_model, node

EPS, EPS16 = 2.0**-23, 2.0**-10


def assert_edge(holds, inside, outside):
    """`holds` is true of the first amount and false of the second. If not, says where it turns."""
    sides = bool(holds(inside)), bool(holds(outside))
    if sides == (True, False):
        return
    near, far = inside, outside
    step = 30 if outside > inside else 1 / 30
    near, far = (far, far * step) if all(sides) else (near / step, near)
    if not holds(near) or holds(far):
        pytest.fail(f"it is {sides} for {inside:g} and {outside:g}, and turns nowhere near")
    for _ in range(5):
        middle = (near * far) ** 0.5
        near, far = (middle, far) if holds(middle) else (near, middle)
    pytest.fail(f"it turns at about {near:.3g}, and not between {inside:g} and {outside:g}")


class Chain:
    """Steps of (operator, weights...), each on the last result: x, t1, t2 and so on, then y.

    A dictionary after the weights holds attributes.
    """

    def __init__(self, x, *steps, opset=20):
        names = ["x", *(f"t{at}" for at in range(1, len(steps))), "y"]
        nodes, weights = [], {}
        for at, (op, *rest) in enumerate(steps):
            attributes = rest.pop() if rest and isinstance(rest[-1], dict) else {}
            own = {
                f"w{at}_{place}": x.dtype.type(value) if type(value) in (int, float) else value
                for place, value in enumerate(rest)
            }
            nodes.append(node(op, [names[at], *own], [names[at + 1]], **attributes))
            weights |= own
        domains = {each.domain for each in nodes} - {""}
        self.model = make_model(nodes, {"x": x}, weights=weights, opset=opset, domains=domains)
        self.trace = tracediff.record(self.model, {"x": x})
        self.tensors = {name: np.array(self.trace[name]) for name in names[1:]}
        self.right = self.tensors["y"]

    def report(self, y, dumped=None, **flags):
        """On a dump of `y`, and of the tensors in `dumped`."""
        dump = {**(dumped or {}), "y": np.asarray(y, self.right.dtype)}
        return tracediff.compare(self.trace, dump, **flags)

    def passes(self, y, dumped=None, **flags):
        status = self.report(y, dumped, **flags).exit_status
        assert status in (0, 1)
        return status == 0

    def offer(self, y, dumped=None, **flags):
        """The shortcut or precision that is offered for a tensor that fails, if any."""
        report = self.report(y, dumped, **flags)
        assert report.exit_status == 1, str(report)
        return report.accept[-1] if report.accept else None


def near_one(*shape, seed=0):
    """Distinct values of one size, so that an absolute error is a relative one too."""
    return np.random.default_rng(seed).uniform(0.9, 1.1, shape).astype(np.float32)


def signs(*shape, seed=7):
    return np.random.default_rng(seed).choice(np.float32([-1, 1]), shape)


def one_off(values, amount, at=None):
    changed = np.array(values)
    changed.flat[changed.size // 3 if at is None else at] += amount
    return changed


def rms(values):
    return float(np.sqrt(np.mean(np.square(values, dtype=np.float64))))
