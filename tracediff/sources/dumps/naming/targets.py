"""The names that a model's tensors can go by in a dump, before any character is changed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from tracediff.core.graph import Node, plain_tensor_names
from tracediff.core.light_dataclass import light_dataclass


class Subject(NamedTuple):
    """What files are named after."""

    by_node: bool = False
    # What stands before the output's number, if there is one.
    separator: str = ""
    first_is_numbered: bool = True
    # The names that `export --plain-names` gives.
    is_plain: bool = False

    @property
    def words(self) -> str:
        if self.is_plain:
            return "plain names"
        which = "the output's number" if self.first_is_numbered else "later outputs' numbers"
        behind = f", `{self.separator}` and {which} behind" if self.separator else ""
        return ("node names" if self.by_node else "tensor names") + behind


@light_dataclass
class Targets:
    """The names that a dump can hold."""

    # The graph's, in order.
    inputs: Sequence[str]
    outputs: Sequence[str] = ()
    weights: Sequence[str] = ()
    nodes: Sequence[Node] = ()
    # Sequences, which a folder holds as `name.0`, `name.1`...
    sequences: frozenset[str] = frozenset()

    @cached_property
    def made(self) -> dict[str, None]:
        return dict.fromkeys(name for node in self.nodes for name in node.outputs if name)

    @cached_property
    def results(self) -> dict[str, None]:
        """A dump must hold one of these. A graph output may be a weight, which no node makes."""
        return self.made | dict.fromkeys(self.outputs)

    def names(self, subject: Subject) -> list[tuple[str, str]]:
        """Each name that a tensor can go by, before spelling, with that tensor."""
        named = [(name, name) for name in (*self.weights, *self.inputs)]
        if subject == Subject():
            named += [(name, name) for name in self.made]
        elif subject.is_plain:
            named += [(plain, name) for name, plain in plain_tensor_names(self.nodes).items()]
        else:
            named += (pair for node in self.nodes for pair in _output_names(node, subject))
        return named + self._inner_names(named, subject)

    def _inner_names(self, named: list[tuple[str, str]], subject: Subject) -> list[tuple[str, str]]:
        """Names inside bodies and functions without their scope, where they stay unique."""
        inner: dict[str, list[str]] = {}
        for node in self.nodes:
            if node.scope:
                for name, tensor in _output_names(node, subject):
                    inner.setdefault(name.removeprefix(node.scope), []).append(tensor)
        taken = {name for name, _ in named} if inner else set()
        return [(name, one[0]) for name, one in inner.items() if not (one[1:] or name in taken)]


def _output_names(node: Node, subject: Subject) -> Iterator[tuple[str, str]]:
    for index, tensor in enumerate(node.outputs):
        if not tensor:
            continue
        by_node = subject.by_node and node.name
        name = node.scope + node.name.removeprefix(node.scope) if by_node else tensor
        if not subject.separator or not (index or subject.first_is_numbered):
            yield name, tensor
            continue
        yield f"{name}{subject.separator}{index}", tensor
        if index and not by_node:
            # A node that has no name of its own goes by its first output's.
            yield f"{node.outputs[0]}{subject.separator}{index}", tensor
            yield f"{name}{subject.separator}0" if subject.first_is_numbered else name, tensor
