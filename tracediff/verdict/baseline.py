"""Known causes, in a TOML file that a team can review."""

from __future__ import annotations

import json
import math
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tracediff.core.errors import TracediffError
from tracediff.core.files import replacing
from tracediff.core.report import Mismatch, Report, TensorResult, Verdict
from tracediff.core.scan import scan
from tracediff.verdict.residual import Residual

# A known cause has grown once its error, or its share of wrong elements, is this many times larger.
_GROWTH = 1.25
_NUMBERS = "error", "wrong", "non_finite"
_MOST_BYTES = 64 << 20
_HEADER = """\
# Known causes. tracediff reports them, but fails only if one grows or a new one appears.
# `error` is the node's own relative L2 error, and `wrong` the share of wrong elements.
# `non_finite` is the share that is wrongly NaN or Inf, which `error` leaves out.
# Write this file again with --update-baseline.
"""


class KnownCause(NamedTuple):
    # A tensor's name. Which tensor stands for a cause depends on the command.
    name: str
    op: str
    error: float = 0.0
    wrong: float = 1.0
    # What is wrong where no number says it, such as a shape or a crash.
    form: str = ""
    # The explanation, for people who read the file. It is never compared.
    why: str = ""
    non_finite: float = 0.0

    @classmethod
    def of(cls, result: TensorResult, mismatch: Mismatch, residual: Residual | None) -> KnownCause:
        error, non_finite = 0.0 if mismatch.form else result.local_error or 0.0, 0.0
        if residual is not None and math.isinf(error):
            # An infinite error could not grow, so the other wrong elements are measured apart.
            is_broken = np.isinf(residual.error)
            actual = np.where(residual.wrong, residual.actual, residual.expected)
            error = scan(residual.expected[~is_broken], actual[~is_broken]).relative
            non_finite = float(is_broken.mean())
        wrong = mismatch.wrong / max(mismatch.total, 1)
        form, why = mismatch.form or "", result.explanation or ""
        return cls(result.name, result.node.op, error, wrong, form, why, non_finite)

    def growth_from(self, known: KnownCause) -> str | None:
        """How this is worse than what the baseline holds, if it is."""
        if self.form != known.form:
            return f"it was: {known.form or 'wrong values'}"
        if self.error > _GROWTH * known.error:
            return f"its error grew from {known.error:.2g} to {self.error:.2g}"
        if self.non_finite > _GROWTH * known.non_finite:
            return f"its NaN and Inf grew from {known.non_finite:.2%} to {self.non_finite:.2%}"
        if self.wrong > _GROWTH * known.wrong:
            return f"its wrong elements grew from {known.wrong:.2%} to {self.wrong:.2%}"
        return None


@dataclass
class Baseline:
    path: Path
    # Whether every cause counts as known, and the file is to be written.
    is_updated: bool = False
    causes: dict[tuple[str, str], KnownCause] = field(default_factory=dict)
    # What this run has found, by the same keys.
    seen: dict[tuple[str, str], KnownCause] = field(default_factory=dict)

    @classmethod
    def of(cls, path: Path | None, update: bool) -> Baseline | None:
        """From the values of --baseline and --update-baseline."""
        if path is None:
            if update:
                raise TracediffError("--update-baseline needs the file. Add --baseline FILE.")
            return None
        if not path.exists():
            if update:
                return cls(path, update)
            raise TracediffError(f"there is no baseline {path}. Add --update-baseline to write it.")
        return cls(path, update, {(cause.name, cause.op): cause for cause in _read(path)})

    def admits(self, cause: KnownCause) -> tuple[bool, str | None]:
        """Record a cause. Returns whether it is known and no worse, and how it grew if it has."""
        key = cause.name, cause.op
        earlier = self.seen.get(key)
        if earlier is None or cause.growth_from(earlier):
            self.seen[key] = cause
        if self.is_updated:
            return True, None
        growth = cause.growth_from(self.causes[key]) if key in self.causes else None
        return key in self.causes and growth is None, growth

    def look_up(self, result: TensorResult, residual: Residual | None = None) -> None:
        """Mark a cause as known, or say how it has grown."""
        if result.mismatch:
            cause = KnownCause.of(result, result.mismatch, residual)
            result.is_known, result.growth = self.admits(cause)

    def gone(self, right: Iterable[str]) -> list[KnownCause]:
        """The listed causes whose names are among those found right."""
        names = set(right)
        return [c for key, c in self.causes.items() if c.name in names and key not in self.seen]

    def update_from(self, report: Report) -> None:
        """Write the file, unless the comparison could not be made."""
        if report.problems:
            report.notes.append(f"{self.path} was left as it is, since the run is incomplete.")
            return
        judged = (Verdict.MATCH, Verdict.CAUSE, Verdict.INHERITED)
        seen = {tensor.name for tensor in report.tensors if tensor.verdict in judged}
        self.write(name for name, _ in self.causes if name not in seen)
        report.notes.append(f"Wrote the baseline {self.path}.")

    def write(self, unjudged: Iterable[str] = ()) -> None:
        """What this run found, and the listed causes that it had no way to see."""
        names = set(unjudged)
        kept = {key: cause for key, cause in self.causes.items() if cause.name in names}
        text = _HEADER + "".join(map(_entry, (kept | self.seen).values()))
        with replacing(self.path) as partial:
            partial.write_bytes(text.encode())


def _entry(cause: KnownCause) -> str:
    lines = ["", "[[cause]]"]
    for key, value in cause._asdict().items():
        if isinstance(value, float) and (value or key != "non_finite"):
            lines.append(f"{key} = {'inf' if math.isinf(value) else repr(float(f'{value:.3g}'))}")
        elif value or key == "name":
            # A JSON string is valid TOML, except that TOML needs DEL escaped.
            text = json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
            lines.append(f"{key} = {text}")
    return "\n".join([*lines, ""])


def _read(path: Path) -> list[KnownCause]:
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise ValueError(f"it is larger than {_MOST_BYTES >> 20} MiB")
        tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        if others := tables.keys() - {"cause"}:
            raise ValueError(f"it has the key {min(others)!r}")
        return [_cause(table) for table in tables.get("cause", [])]
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise TracediffError(
            f"{path} is not a valid baseline: {str(error).rstrip('.')}. "
            "Fix it, or name another file."
        ) from error


def _cause(table: dict[str, object]) -> KnownCause:
    for key in {"name", "op"} - table.keys():
        raise ValueError(f"a cause has no {key}")
    for key, value in table.items():
        is_number = isinstance(value, int | float) and value >= 0
        is_valid = is_number if key in _NUMBERS else isinstance(value, str)
        if key not in KnownCause._fields or not is_valid:
            raise ValueError(f"the cause {table['name']!r} has {key} = {value!r}")
    numbers = {key: float(table[key]) for key in _NUMBERS if key in table}  # type: ignore[arg-type]
    return KnownCause(**table | numbers)  # type: ignore[arg-type]
