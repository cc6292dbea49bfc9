"""Makes a run repeatable without disturbing the caller's random numbers."""

import random
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

from lstmdoctor.options import SEED

# Held by whatever changes the process's state for a while. Overlapping calls would put back each other's.
EXCLUSIVE = threading.RLock()


@contextmanager
def seeded(seed: int = SEED, also: Iterable[object] = ()) -> Iterator[None]:
    """Seeds Python, NumPy, torch and any generators in `also`, and puts them all back afterwards."""
    with EXCLUSIVE:
        yield from _seeded(seed, also)


def _seeded(seed: int, also: Iterable[object]) -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    generators = [torch.default_generator, *(each for each in also if isinstance(each, torch.Generator))]
    if torch.cuda.is_initialized():
        generators += torch.cuda.default_generators
    if torch.backends.mps.is_available():
        generators.append(torch.mps._get_default_mps_generator())
    states = [generator.get_state() for generator in generators]
    try:
        random.seed(seed)
        np.random.seed(seed)
        for generator in generators:
            generator.manual_seed(seed)
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
