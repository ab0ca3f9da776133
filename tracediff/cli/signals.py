"""How signals end a command."""

import os
import signal
import threading
import time
from types import FrameType

_RETRY_SECONDS = 0.02
_LONGEST_WAIT_SECONDS = 3.0

# Keeps the ctypes callbacks alive, since Python cannot see that C still uses them.
_handlers: list[object] = []


def stop_cleanly_on_signals() -> None:
    """Turn signals into exceptions, so that temporary files and a backend's process are removed."""
    deadline: float | None = None

    def stop(number: int, frame: FrameType | None) -> None:
        nonlocal deadline
        deadline = deadline or time.monotonic() + _LONGEST_WAIT_SECONDS
        # An exception in the middle of loading a C extension can crash the process.
        if _is_importing(frame) and time.monotonic() < deadline:
            retry = threading.Timer(_RETRY_SECONDS, os.kill, (os.getpid(), number))
            retry.daemon = True
            retry.start()
        else:
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    usual = (signal.SIG_DFL, signal.default_int_handler)
    for name in ("SIGINT", "SIGTERM", "SIGHUP") if os.name == "posix" else ():
        if signal.getsignal(signal.Signals[name]) in usual:
            signal.signal(signal.Signals[name], stop)


def _is_importing(frame: FrameType | None) -> bool:
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame is not None


def explain_vanished_pages() -> None:
    """Reading a mapped file that another program has just cut short raises SIGBUS.

    A handler of Python's own would never run: it waits for the read to end.
    """
    if os.name != "posix":
        return
    import ctypes

    def leave(number: int) -> None:
        os.write(
            2,
            b"error: a dump, trace or model was cut short while it was read. "
            b"Wait until the program that writes it has finished.\n",
        )
        os._exit(2)

    _handlers.append(ctypes.CFUNCTYPE(None, ctypes.c_int)(leave))
    ctypes.CDLL(None).signal(int(signal.SIGBUS), _handlers[-1])
