"""Spreading numpy work over the cores. numpy lets go of the interpreter while it computes."""

from __future__ import annotations

import contextvars
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

T = TypeVar("T")

# Memory bandwidth runs out before more would help.
_THREADS = min(4, os.cpu_count() or 1)
# Threads take turns at the interpreter between calls, so they pay only on large pieces.
_SMALLEST_SHARE = 1 << 18


def in_shares(work: Callable[[slice], T], count: int, weight: int = 1) -> list[T]:
    """`work` on consecutive slices of `count` items, each of which has `weight` elements."""
    shares = max(1, min(_THREADS, count, count * weight // _SMALLEST_SHARE))
    ends = [count * share // shares for share in range(shares + 1)]
    first, *rest = map(slice, ends, ends[1:])
    # The context holds numpy's error settings.
    others = [_pool().submit(contextvars.copy_context().run, work, part) for part in rest]
    return [work(first), *(other.result() for other in others)]


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_THREADS)


if hasattr(os, "register_at_fork"):
    # A forked child has none of the pool's threads, and would wait for them for ever.
    os.register_at_fork(after_in_child=_pool.cache_clear)
