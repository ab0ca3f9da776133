"""The fixed rule of --atol, --rtol and --decimal."""

from __future__ import annotations

from tracediff.core.dtypes import Array
from tracediff.core.errors import TracediffError
from tracediff.core.light_dataclass import light_dataclass
from tracediff.core.source import Resolution
from tracediff.verdict.allowance import Allowance, Block


@light_dataclass
class Tolerance:
    """A fixed rule, with numpy's meaning: |actual - expected| <= atol + rtol * |expected|."""

    atol: float
    rtol: float

    @classmethod
    def of(cls, atol: float | None, rtol: float | None, decimal: int | None) -> Tolerance | None:
        if decimal is not None:
            if atol is not None or rtol is not None:
                raise TracediffError(
                    "--decimal replaces the other tolerances. Drop --atol and --rtol."
                )
            if abs(decimal) > 300:
                raise TracediffError(f"--decimal is {decimal}. Give a number from -300 to 300.")
            return cls(1.5 * 10.0**-decimal, 0.0)
        if atol is None and rtol is None:
            return None
        if not all(0 <= (value or 0) < float("inf") for value in (atol, rtol)):
            raise TracediffError("--atol and --rtol must be finite, and zero or more.")
        return cls(atol or 0.0, rtol or 0.0)

    def allowance(self, expected: Array, block: Block) -> Allowance:
        return Allowance.of_resolution(Resolution(self.rtol, self.atol), expected, block)
