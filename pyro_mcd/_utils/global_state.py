"""Torch's generators and thread count, changed for a while and then put back."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def spawn_seed(seed: int, *path: int) -> int:
    """A seed for one part of a job, unrelated to that of any other part."""
    return int(np.random.SeedSequence(seed, spawn_key=path).generate_state(1)[0])


@contextmanager
def seeded(seed: int, *devices: torch.device | None) -> Iterator[None]:
    """Seed torch's global generators for code that takes none, and restore them afterwards.

    Those of the GPUs are among them if CUDA is in use, or if one of `devices` is about to use it.
    """
    uses_cuda = torch.cuda.is_initialized() or any(d and d.type == "cuda" for d in devices)
    with torch.random.fork_rng(devices=range(torch.cuda.device_count() if uses_cuda else 0)):
        torch.default_generator.manual_seed(seed)
        if uses_cuda:
            torch.cuda.manual_seed_all(seed)
        yield


@contextmanager
def all_seeded(seed: int, *devices: torch.device | None) -> Iterator[None]:
    """The same with NumPy's and Python's too, from which the user's code may draw."""
    states = np.random.get_state(), random.getstate()
    np.random.seed(seed)
    random.seed(seed)
    try:
        with seeded(seed, *devices):
            yield
    finally:
        np.random.set_state(states[0])
        random.setstate(states[1])


@contextmanager
def threads(count: int | None) -> Iterator[None]:
    """Run on `count` CPU threads, or on as many as now if it is None."""
    before = torch.get_num_threads()
    if count in (None, before):
        yield
        return
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def generator_state(device: torch.device) -> torch.Tensor:
    """That of torch's global generators, which changes whenever they are drawn from."""
    own = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return torch.cat([torch.get_rng_state(), *own])
