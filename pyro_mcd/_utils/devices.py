"""Which device to run on."""

import os

import torch

from pyro_mcd._utils.checks import check_choice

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
