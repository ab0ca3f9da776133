"""The `tracediff` command: what must happen before anything slow is imported."""

import atexit
import os
import sys
from contextlib import suppress

from tracediff.cli.earlier_reports import wipe_earlier_reports
from tracediff.cli.signals import explain_vanished_pages, stop_cleanly_on_signals
from tracediff.cli.tuning import import_numpy_without_blas_threads, on_a_roomy_stack, tune_process


def main() -> None:
    statuses: list[int] = []
    atexit.register(_leave_at_once, statuses)  # The first to be registered runs last.
    try:
        stop_cleanly_on_signals()
        on_a_roomy_stack(lambda: _start(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
    except SystemExit as stop:
        statuses += [stop.code] if isinstance(stop.code, int) else []
        raise


def _leave_at_once(statuses: list[int]) -> None:
    """Exit without freeing every object, which takes 8 ms. All other cleaning up is done."""
    with suppress(OSError, ValueError):
        for status in statuses:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(status)


def _start(arguments: list[str]) -> None:
    wants_help = bool({"--help", "-h"} & set(arguments))
    wiped = [] if wants_help else wipe_earlier_reports(arguments)
    explain_vanished_pages()
    tune_process()
    if not wants_help and arguments[:1] not in ([], ["--version"]):
        import_numpy_without_blas_threads()

    from tracediff.cli.application import run_application

    run_application(arguments, wiped)
