"""Which device to run on."""

import io
import os
import pickle
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import cloudpickle
import torch

from pyro_mcd._utils.checks import check_choice

T = TypeVar("T")

PORTABLE_WEIGHTS = 20_000


def resolve_device(device: str | torch.device, *, distributed: bool = False) -> torch.device:
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    kind = str(device).partition(":")[0]
    check_choice("device", kind, ("auto", "cpu", "cuda"))
    if kind == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"device is {str(device)!r}, but this torch finds no CUDA device")
    place, origin = torch.device(device), f"device is {str(device)!r}"
    if distributed and str(device) == "cuda":
        place = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        origin = f"LOCAL_RANK is {place.index}"
    if kind == "cuda" and (place.index or 0) >= (count := torch.cuda.device_count()):
        raise ValueError(f"{origin}, but this machine has {count} GPU(s), numbered from 0")
    return place


def generator_for(weights: int, device: torch.device, seed: int) -> torch.Generator:
    """For a network's draws. A CPU's give every device the same, but cannot keep a GPU busy."""
    on_device = device.type == "cuda" and weights > PORTABLE_WEIGHTS
    return torch.Generator(device if on_device else "cpu").manual_seed(seed)


def model_device(device: str | torch.device) -> str | torch.device:
    """A hand-written model's own tensors cannot be moved, so "auto" leaves it on the CPU."""
    return "cpu" if device == "auto" else device


def card_for(job: int) -> AbstractContextManager[Any]:
    """Within this, "cuda" is the card that a job gets when jobs are dealt to the cards in turn."""
    return torch.cuda.device(job % torch.cuda.device_count())


def on_cpu(value: T) -> T:
    """A copy of any object, in which every tensor is on the CPU."""
    _CpuPickler(file := io.BytesIO()).dump(value)
    return pickle.loads(file.getvalue())


class _CpuPickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # A parameter is pickled as a plain tensor, which then comes here too.
        if type(value) is torch.Tensor and value.is_cuda:
            return value.detach().cpu().requires_grad_(value.requires_grad).__reduce_ex__(4)
        if isinstance(value, torch.device) and value.type == "cuda":
            return torch.device, ("cpu",)
        return super().reducer_override(value)


@contextmanager
def without_cudnn() -> Iterator[None]:
    """`cudnn.flags` would read all the other flags too, which raises for some of their values."""
    before, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = before
