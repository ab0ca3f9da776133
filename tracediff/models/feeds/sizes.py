"""Choosing the sizes that a model's inputs leave open.

An open size comes from the weights that read the input, such as a Conv's channels. Failing that, it
comes from an axis with the same role in another input, and else it is the role's usual size.
"""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tracediff.core.dtypes import format_shape
from tracediff.core.errors import TracediffError
from tracediff.models.feeds.declared import DeclaredInput
from tracediff.models.feeds.roles import axis_roles, name_words, usual_size
from tracediff.models.feeds.usage import InputUsage

_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.FloorDiv: operator.floordiv,
}
_LONGEST_FORMULA = 200
_RECURRENT = {("LSTM", 0), ("GRU", 0), ("RNN", 0)}


class NamedDimensions:
    """The sizes of named dimensions, each with what set it."""

    def __init__(self, inputs: Sequence[DeclaredInput], dims: Mapping[str, int]) -> None:
        self.sizes: dict[str, int] = {}
        self._origins: dict[str, str] = {}
        declared = [dim for each in inputs for dim in each.dims or () if isinstance(dim, str)]
        known = dict.fromkeys(name for dim in declared for name in (dim, *_variables(dim)))
        for name, size in dims.items():
            if name not in known:
                raise TracediffError(
                    f"--dim names {name!r}, but the symbolic dimensions of the model's inputs "
                    f"are: {', '.join(known) or 'none'}. --shape sets unnamed ones."
                )
            self._bind(name, size, "--dim")

    def bind_shape(self, declared: DeclaredInput, shape: tuple[int, ...], origin: str) -> None:
        for dim, size in zip(declared.dims or (), shape, strict=False):
            if isinstance(dim, str):
                self._bind(dim, size, f"{origin} {declared.name!r} {format_shape(shape)}")

    def suggest_length(self, declared: DeclaredInput, length: int) -> None:
        """Size an input's last axis, unless that or another of its sizes has been set."""
        dims = declared.dims or (None,)
        if isinstance(dims[-1], str) and not any(dim in self.sizes for dim in dims):
            self._bind(dims[-1], length, "--fill")

    def _bind(self, name: str, size: int, origin: str) -> None:
        if self.sizes.setdefault(name, size) != size:
            raise TracediffError(
                f"the dimension {name!r} is {self.sizes[name]} in {self._origins[name]}, "
                f"but {size} in {origin}. Make them agree."
            )
        self._origins.setdefault(name, origin)


class InputShapes:
    """The shape of every input. The `known` ones are kept, and the others guessed to fit them."""

    def __init__(
        self,
        inputs: Sequence[DeclaredInput],
        known: Mapping[str, tuple[int, ...]],
        symbols: NamedDimensions,
        usage: InputUsage,
        config: Mapping[str, Any],
        starts_empty: bool = False,
    ) -> None:
        """With `starts_empty`, a cache whose length nothing sets holds no token."""
        self._symbols = symbols.sizes
        self._config = config
        # The size of the first axis seen in each role; other axes in that role follow it.
        self._of_role: dict[str, int] = {}
        self._guesses: dict[str, str] = {}
        dims = {each.name: known.get(each.name, each.dims or ()) for each in inputs}
        self._roles = {
            each.name: axis_roles(
                each, len(dims[each.name]), not _RECURRENT.isdisjoint(usage.uses(each.name))
            )
            for each in inputs
        }
        axes = [
            (name, axis, dim, self._roles[name][axis])
            for name in dims
            for axis, dim in enumerate(dims[name])
        ]
        self._has_past = any(role == "past" for *_, role in axes)
        # A fixed axis of floats may be a weight's or a state's, whatever its place suggests.
        doubtful = {
            (each.name, axis)
            for each in inputs
            for axis, dim in enumerate(each.dims or ())
            if isinstance(dim, int) and each.holds_floats
        }
        for name, axis, dim, role in axes:
            size = self._symbols.get(dim) if isinstance(dim, str) else dim
            if size is None and (size := usage.weight_sizes(name, len(dims[name])).get(axis)):
                self._settle(name, axis, dim, size, " (from the weights)")
            if size is not None and (role == "past" or (name, axis) not in doubtful):
                self._of_role.setdefault(role, size)
        self._fit_cache(inputs)
        if starts_empty:
            self._of_role.setdefault("past", 0)
        # A mask's length is a sum of the others, and a formula needs its variables.
        axes.sort(key=lambda each: (each[3] == "total", bool(_variables(each[2]))))
        found = {(name, axis): self._size(name, axis, dim, role) for name, axis, dim, role in axes}
        self.shapes = {
            name: tuple(found[name, axis] for axis in range(len(dims[name]))) for name in dims
        }

    @property
    def note(self) -> str | None:
        if not self._guesses:
            return None
        guesses = ", ".join(f"{name}={size}" for name, size in self._guesses.items())
        return f"Guessed {guesses}; --dim and --shape set other sizes."

    @property
    def past(self) -> int:
        """The number of tokens in the key and value cache."""
        return self._role_size("past")[0] if self._has_past else 0

    def length(self, name: str) -> int:
        """What an input such as `audio_lengths` holds: the length of the input that it is about."""
        subject = name_words(name).split()[:-1]
        others = sorted(self.shapes, key=lambda other: name_words(other).split() != subject)
        for other in others:
            for role, size in zip(self._roles[other], self.shapes[other], strict=True):
                if role in ("sequence", "source", "frames", "samples") and other != name:
                    return size
        return 1

    def _fit_cache(self, inputs: Sequence[DeclaredInput]) -> None:
        """Size the cache by the mask, whose length is that of the past plus the new tokens."""
        if not self._has_past:
            return
        masks = [each.dims[-1] for each in inputs if "mask" in name_words(each.name) and each.dims]
        tokens = [each.dims[-1] for each in inputs if "ids" in name_words(each.name) and each.dims]
        if any(isinstance(dim, str) and re.search(r"\+ *1$", dim) for dim in masks):
            self._of_role.setdefault("sequence", 1)
        if any(dim is not None and dim in tokens for dim in masks):
            self._of_role.setdefault("past", 0)
        if "total" in self._of_role:
            rest = self._of_role["total"] - self._role_size("sequence")[0]
            self._of_role.setdefault("past", max(rest, 0))

    def _size(self, name: str, axis: int, dim: int | str | None, role: str) -> int:
        if isinstance(dim, int):
            return dim
        label = dim or f"{name}[{axis}]"
        if label not in self._symbols:
            # Exporters write `past + 1` for a mask whatever the number of new tokens.
            size = self._evaluate(label, role) if role != "total" and _variables(dim) else None
            size, origin = self._role_size(role) if size is None else (size, "")
            self._settle(name, axis, dim, size, origin)
        self._of_role.setdefault(role, self._symbols[label])
        return self._symbols[label]

    def _settle(self, name: str, axis: int, dim: int | str | None, size: int, origin: str) -> None:
        label = str(dim or f"{name}[{axis}]")
        self._symbols[label] = size
        self._guesses[label] = f"{size}{origin}"

    def _role_size(self, role: str) -> tuple[int, str]:
        if role in self._of_role and role != "other":
            return self._of_role[role], ""
        if role == "total":
            own = next((r for r in ("sequence", "source", "samples") if r in self._of_role), None)
            return self.past + self._role_size(own or "sequence")[0], ""
        if role == "sequence" and "total" in self._of_role:
            return max(self._of_role["total"] - self._of_role.get("past", 0), 1), ""
        return usual_size(role, self._config)

    def _evaluate(self, formula: str, role: str) -> int | None:
        """The value of a dimension such as `2*frames + 1`."""

        def value(node: ast.expr) -> int:
            if isinstance(node, ast.Constant) and type(node.value) is int:
                return node.value
            if isinstance(node, ast.Name):
                if node.id not in self._symbols:
                    self._settle("", 0, node.id, *self._role_size(role))
                return self._symbols[node.id]
            if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
                return _OPERATORS[type(node.op)](value(node.left), value(node.right))
            raise ValueError(formula)

        try:
            return max(value(ast.parse(formula, mode="eval").body), 0)
        except (SyntaxError, ValueError, ZeroDivisionError):
            return None


def _variables(dim: int | str | None) -> list[str]:
    """The names in a dimension that is a formula."""
    if not isinstance(dim, str) or len(dim) > _LONGEST_FORMULA or not re.search(r"[-+*/]", dim):
        return []
    return re.findall(r"[A-Za-z_]\w*", dim)
