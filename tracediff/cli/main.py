"""The `tracediff` command: what must happen before anything slow is imported."""

import atexit
import ctypes
import gc
import os
import sys

from tracediff.cli.earlier_reports import wipe_earlier_reports
from tracediff.cli.signals import explain_vanished_pages, stop_cleanly_on_signals

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_MOST_KEPT_BYTES = 512 << 20


def main() -> None:
    try:
        stop_cleanly_on_signals()
        _start(sys.argv[1:])
    except KeyboardInterrupt:
        sys.exit(130)


def _start(arguments: list[str]) -> None:
    wiped = [] if {"--help", "-h"} & set(arguments) else wipe_earlier_reports(arguments)
    explain_vanished_pages()
    # By default, idle BLAS threads spin for 30 ms on the cores that writing and scanning need.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "19")
    # Tensors are freed by their counts. Searching all of numpy and onnx for cycles, again and
    # again and once more at exit, costs a tenth of a small run.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    # The threads that scan and write need the interpreter only for a moment between long calls.
    sys.setswitchinterval(0.0002)

    _keep_freed_memory()

    from tracediff.cli.application import run_application

    run_application(arguments, wiped)


def _keep_freed_memory() -> None:
    """glibc hands each large tensor back to the system, which then clears it again for the next."""
    if sys.platform == "linux":
        mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda *_: 0)  # musl has none.
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, _MOST_KEPT_BYTES)
