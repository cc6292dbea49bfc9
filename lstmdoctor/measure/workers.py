"""Runs independent jobs side by side, each on one core.

PyTorch would split every small operation among the cores instead. Each result then has to travel from one
core's cache to another's, which doubles the time where the cores share no cache.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

import torch

Job = TypeVar("Job")


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(thread_name_prefix="lstmdoctor", initializer=_use_one_core)


def _use_one_core() -> None:
    torch.get_num_threads()  # a thread's first use of torch would overwrite the setting
    torch.set_num_threads(1)


@contextmanager
def cores(count: int) -> Iterator[None]:
    """Lets PyTorch use so many cores for this thread's operations."""
    before = torch.get_num_threads()
    if count == before:
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def side_by_side(work: Callable[[Job], None], jobs: Sequence[Job], threads: int) -> None:
    """A job that is alone gets all `threads` for its operations."""
    with cores(1 if len(jobs) > 1 else threads):
        others = [_pool(os.getpid()).submit(work, job) for job in jobs[1:]]
        try:
            work(jobs[0])
        finally:
            wait(others)
    for other in others:
        other.result()
