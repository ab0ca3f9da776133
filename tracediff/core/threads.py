"""Spreading numpy work over the cores. numpy lets go of the interpreter while it computes."""

from __future__ import annotations

import contextvars
import os
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor

T = TypeVar("T")

_CORES = min(16, os.cpu_count() or 1)
# For all but matrix products, memory bandwidth runs out before more would help.
_MOST_STREAMS = 4
# Threads take turns at the interpreter between calls, so they pay only on large pieces.
_SMALLEST_SHARE = 1 << 19

# Set where BLAS was told to start no threads of its own. Large products are then shared out here.
shares_products = False


def in_shares(
    work: Callable[[slice], T], count: int, weight: int = 1, most: int = _MOST_STREAMS
) -> list[T]:
    """`work` on consecutive slices of `count` items, each of which has `weight` elements."""
    shares = max(1, min(_CORES, most, count, count * weight // _SMALLEST_SHARE))
    if shares == 1:
        return [work(slice(0, count))]
    ends = [count * share // shares for share in range(shares + 1)]
    first, *rest = map(slice, ends, ends[1:])
    # The context holds numpy's error settings.
    others = [(part, _pool().submit(contextvars.copy_context().run, work, part)) for part in rest]
    # On a busy machine, a share that no thread has begun is done sooner here.
    return [work(first), *(work(part) if job.cancel() else job.result() for part, job in others)]


@cache
def _pool() -> ThreadPoolExecutor:
    from concurrent.futures import ThreadPoolExecutor  # It imports logging, which takes 2 ms.

    return ThreadPoolExecutor(_CORES)


if hasattr(os, "register_at_fork"):
    # A forked child has none of the pool's threads, and would wait for them for ever.
    os.register_at_fork(after_in_child=_pool.cache_clear)
