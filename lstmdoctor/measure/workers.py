"""Runs independent jobs side by side, each on one core.

PyTorch would split every small operation among the cores instead. Each result then has to travel from one
core's cache to another's, which doubles the time where the cores share no cache.
"""

import os
import threading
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
    """torch also makes the setting the default for new threads, so a passing thread puts that back."""
    if (default := torch.get_num_threads()) > 1:
        torch.set_num_threads(1)
        restorer = threading.Thread(target=torch.set_num_threads, args=(default,))
        restorer.start()
        restorer.join()


@contextmanager
def cores(count: int) -> Iterator[None]:
    """Lets PyTorch use so many cores for this thread's operations."""
    before = torch.get_num_threads()
    if count == before:
        yield
        return
    _use_one_core() if count == 1 else torch.set_num_threads(count)
    try:
        yield
    finally:
        _use_one_core() if before == 1 else torch.set_num_threads(before)


def side_by_side(work: Callable[[Job], None], jobs: Sequence[Job], threads: int) -> None:
    """A job that is alone gets all `threads` for its operations."""
    handed = jobs[1:] if threading.main_thread().is_alive() else []  # pools close when the script ends
    with cores(1 if handed else threads):
        others = [_pool(os.getpid()).submit(work, job) for job in handed]
        try:
            for job in jobs[: len(jobs) - len(handed)]:
                work(job)
        finally:
            wait(others)
    for other in others:
        other.result()
