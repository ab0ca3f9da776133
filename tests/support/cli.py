"""Running the command line as a user does."""

import subprocess
import sys


def tracediff_command(*arguments, **options):
    """Run `tracediff` in a process of its own. No run may end in a traceback."""
    command = [sys.executable, "-m", "tracediff", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=300, **options)
    assert "Traceback" not in result.stderr, result.stderr
    return result
