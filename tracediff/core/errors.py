"""The errors that tracediff raises on purpose."""


class TracediffError(Exception):
    """Bad input or a failed environment. The message names the cause and the remedy.

    The command line prints it and exits with status 2. A mismatch is never an error.
    """


class OperatorError(TracediffError):
    """The reference has no implementation of a node, or cannot run it on the given inputs."""


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote inside a message."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__
