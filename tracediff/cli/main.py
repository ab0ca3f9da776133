"""The `tracediff` command: what must happen before anything slow is imported."""

import atexit
import ctypes
import gc
import os
import sys
from contextlib import suppress

from tracediff.cli.earlier_reports import wipe_earlier_reports
from tracediff.cli.signals import explain_vanished_pages, stop_cleanly_on_signals

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_MOST_KEPT_BYTES = 512 << 20


def main() -> None:
    statuses: list[int] = []
    atexit.register(_leave_at_once, statuses)  # The first to be registered runs last.
    try:
        stop_cleanly_on_signals()
        _start(sys.argv[1:])
    except KeyboardInterrupt:
        sys.exit(130)
    except SystemExit as stop:
        statuses += [stop.code] if isinstance(stop.code, int) else []
        raise


def _leave_at_once(statuses: list[int]) -> None:
    """Threads have ended and temporary files are gone. Freeing every object would take 8 ms."""
    with suppress(OSError, ValueError):
        for status in statuses:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(status)


def _start(arguments: list[str]) -> None:
    wiped = [] if {"--help", "-h"} & set(arguments) else wipe_earlier_reports(arguments)
    explain_vanished_pages()
    # By default, idle BLAS threads spin for 30 ms on the cores that writing and scanning need.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "19")
    # Tensors are freed by their counts. Searching all of numpy and onnx for cycles, again and
    # again, costs a tenth of a small run.
    gc.set_threshold(200_000)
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
