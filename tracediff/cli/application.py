"""Running a subcommand, and turning whatever it raises into a message and a status."""

import sys
from importlib import import_module
from itertools import pairwise
from typing import Annotated

import typer

from tracediff.cli.console import drop_unwritable_output, prepare_streams, say_error
from tracediff.cli.flag_groups import with_groups_spread
from tracediff.cli.report_files import mark_unfinished
from tracediff.core.errors import TracediffError, first_line
from tracediff.version import __version__

COMMANDS = ("record", "compare", "show", "export", "repro", "bisect", "probe", "bench")


def run_application(arguments: list[str], wiped_reports: list[tuple[str, str]]) -> None:
    prepare_streams()
    try:
        mark_unfinished(wiped_reports)
        _run(arguments)
    except BrokenPipeError:
        pass  # The reader has seen enough, as in `tracediff show | head`.
    except TracediffError as error:
        say_error(str(error))
    except MemoryError:
        say_error("out of memory. Record smaller inputs, with --shape or --dim.")
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        say_error(f"{place}{error.strerror or first_line(error)}. Check the path and the disk.")
    except Exception:
        # Python's own status for a crash is 1, which here would blame the backend.
        sys.excepthook(*sys.exc_info())
        say_error("this is a bug in tracediff. Please report it with the lines above.")
    drop_unwritable_output()
    sys.exit(2)


def _run(arguments: list[str]) -> None:
    # An empty path is the current folder, and an empty --exec would pass on an old dump.
    for before, argument in pairwise(["tracediff", *arguments]):
        if not argument:
            raise TracediffError(f"the argument after {before} is empty. Is a variable not set?")
    try:
        _application(arguments)(prog_name="tracediff")
    except SystemExit as stop:
        # Typer answers a closed pipe with status 1, which here would blame the backend.
        if isinstance(stop.__context__, BrokenPipeError):
            raise stop.__context__ from None
        sys.stdout.flush()
        raise


def _application(arguments: list[str]) -> typer.Typer:
    application = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["--help", "-h"]},
    )
    application.callback()(_tracediff)
    # Typer builds every registered command's flags, which takes longer than a small comparison.
    for name in arguments[:1] if set(arguments[:1]) & set(COMMANDS) else COMMANDS:
        command = getattr(import_module(f"tracediff.cli.{name}"), name)
        application.command(name)(with_groups_spread(command))
    return application


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"tracediff {__version__}")
        raise typer.Exit


def _tracediff(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Find the operators that an ONNX backend or a converted model gets wrong.

    Start with `tracediff record -m resnet`, then `tracediff compare --runtime tract`.
    """
