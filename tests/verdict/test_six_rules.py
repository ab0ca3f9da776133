"""The six rules of docs/verdicts.md, on seeded chains of operators in each precision."""

import numpy as np
import pytest

import tracediff
from tests.support.models import make_model, node, normal
from tests.verdict.kernels import TYPES, rounded

SHAPE = (1, 8, 12, 16)
EPS = {"float32": 2.0**-23, "fp16": 2.0**-10, "bf16": 2.0**-7}
# The least relative fault that must be found in a node alone.
FAINTEST = {"float32": 3e-4, "fp16": 3 * EPS["fp16"], "bf16": 3 * EPS["bf16"]}


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def layer_norm(x, scale):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * scale


# For each operator: the backend's kernel, the shapes of its weights, and its attributes.
KERNELS = {
    "MatMul": (np.matmul, [(16, 16)], {}),
    "Conv": (lambda x, w: np.einsum("oc,nchw->nohw", w[:, :, 0, 0], x), [(8, 8, 1, 1)], {}),
    "Add": (np.add, [(16,)], {}),
    "Mul": (np.multiply, [(12, 16)], {}),
    "Tanh": (np.tanh, [], {}),
    "Sigmoid": (lambda x: 1 / (1 + np.exp(-x)), [], {}),
    "LeakyRelu": (lambda x: np.where(x > 0, x, x * np.float32(0.3)), [], {"alpha": 0.3}),
    "Softmax": (softmax, [], {}),
    "LayerNormalization": (layer_norm, [(16,)], {}),
    "Neg": (np.negative, [], {}),
}


class Chain:
    """A float32 model, and a backend that holds its weights and tensors in `kind`."""

    def __init__(self, seed, kind, length=5):
        self.random, self.kind = np.random.default_rng(seed), kind
        self.ops = self.random.permutation(list(KERNELS))[:length].tolist()
        self.names = [f"t{at}" for at in range(length)]
        self.weights, nodes = {}, []
        for at, op in enumerate(self.ops):
            own = {
                f"w{at}": normal(*shape, seed=seed + at, scale=0.3) + (op == "LayerNormalization")
                for shape in KERNELS[op][1]
            }
            self.weights |= own
            reads = [["x", *self.names][at], *own]
            nodes.append(node(op, reads, [self.names[at]], **KERNELS[op][2]))
        self.feeds = {"x": normal(*SHAPE, seed=seed)}
        self.model = make_model(nodes, self.feeds, weights=self.weights)
        self.trace = tracediff.record(self.model, self.feeds)
        self.flags = {"precision": None if kind == "float32" else kind}

    def run(self, faults=None):
        tensors, value = {}, rounded(self.feeds["x"], self.kind)
        for at, (op, name) in enumerate(zip(self.ops, self.names, strict=True)):
            weights = [rounded(self.weights[f"w{at}"], self.kind)] if KERNELS[op][1] else []
            with np.errstate(all="ignore"):
                value = KERNELS[op][0](value, *weights)
                value = rounded((faults or {}).get(name, lambda same: same)(value), self.kind)
            tensors[name] = value
        return tensors

    def compare(self, tensors, **flags):
        return tracediff.compare(self.trace, tensors, "continue", **self.flags | flags)

    def site(self):
        return self.names[self.random.integers(len(self.names))]

    def partial(self, tensors, keeping=()):
        """About half of the tensors, with the output."""
        kept = {*keeping, self.names[-1], *(n for n in self.names if self.random.random() < 0.5)}
        return {name: value for name, value in tensors.items() if name in kept}

    def faults(self):
        """Functions from a relative size to a fault: a factor, noise, and one element."""
        signs = self.random.choice([-1, 1], SHAPE)
        lone = np.arange(signs.size).reshape(SHAPE) == self.random.integers(signs.size)
        return [
            lambda size: lambda y: y * (1 + size),
            lambda size: lambda y: y + size * signs * np.sqrt(np.mean(y * y)),
            lambda size: lambda y: y + size * lone * np.sqrt(np.mean(y * y)),
        ]


@pytest.fixture(params=[(seed, kind) for kind in TYPES for seed in range(5)], ids=str)
def chain(request):
    return Chain(*request.param)


def causes(report):
    return [cause.name for cause in report.causes]


def test_a_right_run_passes_whole_and_in_part(chain):
    tensors = chain.run()
    for dump in (tensors, chain.partial(tensors), {chain.names[-1]: tensors[chain.names[-1]]}):
        assert chain.compare(dump).passed, chain.ops


def test_1_a_pass_means_that_it_was_checked(chain):
    right, output = chain.run(), chain.names[-1]
    inner = {name: value for name, value in right.items() if name != output}
    assert chain.compare(inner).exit_status == 2
    allowed = chain.compare(inner, allow_partial=True)
    assert allowed.passed and f"the output {output} was not seen" in " ".join(str(allowed).split())
    site = chain.site()
    unseen = {name: value for name, value in right.items() if name != chain.names[1]}
    assert chain.compare(unseen, only=chain.names[1]).exit_status == 2
    for fault in chain.faults()[:2]:
        wrong = chain.run({site: fault(FAINTEST[chain.kind])})
        assert causes(chain.compare(wrong)) == [site], (chain.ops, site)
        gross = chain.run({site: fault(0.5)})
        assert not chain.compare(chain.partial(gross, keeping=[site])).passed


@pytest.mark.parametrize("seed", range(6))
def test_2_a_tensor_does_not_choose_its_own_tolerance(seed):
    chain = Chain(seed, "float32")
    site = chain.names[seed % 4]
    for kind in ("fp16", "bf16"):
        tensors = chain.run({site: lambda y, kind=kind: rounded(y, kind)})
        stored = tensors | {site: tensors[site].astype(TYPES[kind])}
        assert causes(chain.compare(tensors)) == causes(chain.compare(stored)) == [site]


def test_2_the_allowed_error_does_not_depend_on_the_error(chain):
    site, lone = chain.site(), chain.faults()[2]
    reports = [chain.compare(chain.run({site: lone(size)})) for size in (3, 30)]
    first, second = (report.causes[0].mismatch for report in reports)
    assert first.worst.index == second.worst.index and first.allowed == second.allowed


def test_3_a_worse_error_never_passes_where_a_lesser_one_fails(chain):
    site, right = chain.site(), chain.run()
    kept = chain.partial(right, keeping=[site]).keys()
    sizes = EPS[chain.kind] * 4.0 ** np.arange(-1, 12)
    for fault in chain.faults():
        runs = (chain.run({site: fault(size)}) for size in sizes[sizes < 20])
        passes = [chain.compare({name: run[name] for name in kept}).passed for run in runs]
        assert passes == sorted(passes, reverse=True) and not passes[-1], (chain.ops, site)


def test_4_every_path_gives_one_verdict(chain):
    site, faults = chain.site(), chain.faults()
    for size in EPS[chain.kind] * np.array([1, 12, 150]):
        tensors = chain.run({site: faults[chain.random.integers(3)](size)})
        for dump in (tensors, chain.partial(tensors)):
            plain = chain.compare(dump)
            for flags in ({"replay_all": True}, {"table": True}):
                other = chain.compare(dump, **flags)
                assert [t.verdict for t in other.tensors] == [t.verdict for t in plain.tensors]
            first = tracediff.compare(chain.trace, dump, "terminate", **chain.flags)
            assert (first.exit_status, causes(first)[:1]) == (plain.exit_status, causes(plain)[:1])


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_5_a_new_nan_or_infinity_never_passes(chain, poison):
    site, lone = chain.site(), chain.faults()[2](1)

    def fault(y):
        return np.where(lone(y) != y, poison, y)

    tensors = chain.run({site: fault})
    assert causes(chain.compare(tensors)) == [site]
    assert causes(chain.compare(chain.partial(tensors, keeping=[site]))) == [site]


def test_5_a_shape_or_a_type_is_always_checked(chain):
    site, right = chain.site(), chain.run()
    for wrong in (right[site][:, 1:], right[site].swapaxes(2, 3), right[site].astype(np.int32)):
        assert causes(chain.compare(chain.partial(right | {site: wrong}, [site]))) == [site]
    output = chain.names[-1]
    squeezed = tracediff.compare(
        chain.trace, runtime=lambda path: lambda feeds: {output: right[output][0]}, **chain.flags
    )
    assert squeezed.exit_status == 1


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("writer", ["Neg", "Tanh", "LeakyRelu", "Softmax"])
@pytest.mark.parametrize("dumped_as_made", [True, False])
def test_6_the_node_that_overwrote_an_input_is_blamed(kind, writer, dumped_as_made):
    feeds = {"x": normal(6, 16, seed=len(writer))}
    nodes = [node("Sin", ["x"], ["a"]), node(writer, ["a"], ["r"], **KERNELS[writer][2])]
    nodes += [node("Exp", ["a"], ["e"]), node("Sigmoid", ["a"], ["s"])]
    nodes.append(node("Sum", ["r", "e", "s"], ["y"]))
    a = rounded(np.sin(feeds["x"]), kind)
    r = rounded(KERNELS[writer][0](a), kind)
    e, s = rounded(np.exp(r), kind), rounded(KERNELS["Sigmoid"][0](r), kind)
    tensors = {
        "a": a if dumped_as_made else r,
        "r": r,
        "e": e,
        "s": s,
        "y": rounded(r + e + s, kind),
    }
    precision = None if kind == "float32" else kind
    for dump in (tensors, {name: tensors[name] for name in "arey"}):
        for mode in ("continue", "terminate"):
            report = tracediff.compare(
                make_model(nodes, feeds), dump, mode, inputs=feeds, precision=precision
            )
            assert causes(report) == ["r"] and "overwrites" in report.causes[0].explanation
