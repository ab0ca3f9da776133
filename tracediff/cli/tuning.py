"""Settings of the whole process that make a command quicker. The Python API changes none."""

import ctypes
import gc
import os
import sys
from collections.abc import Callable

from tracediff.core import threads

_BLAS_THREADS = "OPENBLAS_NUM_THREADS"
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_MOST_KEPT_BYTES = 512 << 20
_STACK_SLOTS = 1 << 15


def tune_process() -> None:
    # Where BLAS has threads, as in a backend's process, idle ones would spin for 30 ms.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "19")
    # Reference counting frees the tensors. Searching all of numpy and onnx for cycles, again and
    # again, costs a tenth of a small run.
    gc.set_threshold(200_000)
    # The threads that scan and write need the interpreter only for a moment between long calls.
    sys.setswitchinterval(0.0002)
    # glibc hands each large tensor back to the system, which then clears it again for the next.
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, _MOST_KEPT_BYTES)


def import_numpy_without_blas_threads() -> None:
    """OpenBLAS's threads spin while they wait for each other, or for work.

    That starves the threads that write and scan, and on a busy machine takes several times as
    long. Backends inherit the environment, so the setting is taken out again.
    """
    if _BLAS_THREADS in os.environ or "OMP_NUM_THREADS" in os.environ:
        return
    os.environ[_BLAS_THREADS] = "1"
    try:
        import numpy  # noqa: F401
    finally:
        del os.environ[_BLAS_THREADS]
    threads.shares_products = True


def on_a_roomy_stack(work: Callable[[], None]) -> None:
    """CPython keeps frames in chunks of 16 kB, and maps a new one whenever a call crosses the end.

    Nested imports do that over a thousand times. One large frame gets a chunk of twice its size,
    whose other half then holds all that it calls.
    """

    def call() -> None:
        work()

    call.__code__ = call.__code__.replace(co_stacksize=_STACK_SLOTS)
    call()
