"""Where a backend's tensors come from, which decides how much of their form is forgiven."""

from __future__ import annotations

from enum import Enum, auto


class Provenance(Enum):
    """A wrong shape looks like a way of storing tensors, such as flat, or NHWC.

    The less stands between the backend and tracediff, the less a shape is put down to that.
    """

    # Files or a mapping that the user made. One tensor can show a convention.
    STORED = auto()
    # Files that an --exec command wrote. A convention must show in several tensors.
    COMMAND = auto()
    # The arrays that a runtime returned. Their shapes are taken as they are.
    RUNTIME = auto()
