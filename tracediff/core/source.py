"""The one shape that every ACTUAL takes before it is compared."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from tracediff.core.dtypes import Array, Value
from tracediff.core.graph import Node
from tracediff.core.light_dataclass import light_dataclass


class Unjudgeable(Exception):
    """A tensor is present but cannot be judged; the message is the reason.

    `damaged` marks a broken file, which keeps the run from passing.
    """

    def __init__(self, reason: str, *, damaged: bool = False) -> None:
        super().__init__(reason)
        self.damaged = damaged


@light_dataclass
class Resolution:
    """How far a value may lie from the true one because of the way that it is stored."""

    relative: float = 0.0
    # A number, or an array that broadcasts against the tensor.
    absolute: float | Array = 0.0

    def at(self, size: Array) -> Array | float:
        """The distance for values of this size."""
        return self.relative * size + self.absolute if self else 0.0

    def __bool__(self) -> bool:
        return bool(self.relative) or not isinstance(self.absolute, float) or bool(self.absolute)


FULL_RESOLUTION = Resolution()


class Source(Mapping[str, Value]):
    """A backend's tensors, read lazily, under the trace's names.

    A value has the trace's shape and type wherever a convention of the whole source accounts
    for the difference; only a float type narrower than the trace's is kept, since it shows
    the backend's precision. Any other difference is left for the comparison to blame.
    Reading may raise `Unjudgeable`; `in` raises nothing. Graph inputs may be included.
    """

    # Whether tracediff itself computed the tensors, from the trace's inputs.
    ran_on_given_inputs = False
    # Whether `was_fed` holds for any operand.
    is_cut = False
    # Whether each tensor's own float type is its precision, as a converted model declares it.
    types_are_declared = False

    def __init__(self, tensors: Mapping[str, Value], label: str) -> None:
        self._tensors = tensors
        self.label = label
        # Sentences for the report. The lists may grow while tensors are read.
        self.notes: list[str] = []
        # As notes, but each keeps the run from passing.
        self.problems: list[str] = []
        # Names of files or entries that pair with no tensor.
        self.unpaired: list[str] = []

    def layout(self) -> str | None:
        """Once tensors of four axes are found to be stored with their channels last, "nhwc"."""
        return None

    def resolution(self, name: str) -> Resolution:
        """The rounding of a tensor's stored values beyond its type's: digits, a quantised step."""
        return FULL_RESOLUTION

    def read_resolution(self, name: str) -> Resolution:
        """How far what the backend's nodes read may lie from a tensor or weight as known here."""
        return self.resolution(name)

    def was_fed(self, node: Node, name: str) -> bool:
        """Whether the model was cut here, so that `node` read the trace's own value of `name`."""
        return False

    def as_read(self, node: Node, name: str, known: Value) -> Value:
        """What `node` really read for an operand that is `known` here: perhaps a rounded copy."""
        return known

    def fault_at(self, name: str) -> str | None:
        """Why a tensor's node is wrong whatever it gave, as with a wrongly converted weight."""
        return None

    def maker(self, name: str) -> Node | None:
        """The node to blame for a tensor, where it has swallowed those after it, as a Conv may."""
        return None

    def is_mapped(self, name: str) -> bool:
        """Whether a tensor lies in a file as an array, so that `peek` costs next to nothing."""
        return False

    def peek(self, name: str) -> Array:
        """A mapped tensor as it is stored. Any thread may ask, and no verdict changes by it.

        While the caller holds the array, indexing gives that same one unless a convention applies.
        """
        raise NotImplementedError

    def __getitem__(self, name: str) -> Value:
        return self._tensors[name]

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)
