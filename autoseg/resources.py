"""The cores that this process may use, and work spread over them."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import psutil
from threadpoolctl import threadpool_limits

T = TypeVar("T")
R = TypeVar("R")


def core_count() -> int:
    """Physical cores, within the process's affinity and its container's quota."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    quota = Path("/sys/fs/cgroup/cpu.max")
    if quota.exists():
        granted, period = quota.read_text().split()
        if granted != "max":
            limits.append(max(int(granted) // int(period), 1))
    return min(limits)


def case_workers() -> int:
    """How many scans to hold at once: one a core, with 2 GB of memory for each."""
    return max(min(core_count(), psutil.virtual_memory().available // 2**31), 1)


def parallel_map(function: Callable[[T], R], items: Iterable[T], workers: int | None = None) -> Iterator[R]:
    """Results in order. Threads suffice, since decompression, numpy and torch release the interpreter's lock."""
    workers = workers or case_workers()
    with threadpool_limits(1, user_api="blas"):
        pool = ThreadPoolExecutor(workers)
        try:
            yield from (pool.map if workers > 1 else map)(function, items)
        finally:
            pool.shutdown(cancel_futures=True)
