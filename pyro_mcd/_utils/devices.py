"""Which device to run on."""

import os

import torch

from pyro_mcd._utils.checks import check_choice


def resolve_device(device: str | torch.device, *, distributed: bool = False) -> torch.device:
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    kind = str(device).partition(":")[0]
    check_choice("device", kind, ("auto", "cpu", "cuda"))
    if kind == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"device is {str(device)!r}, but this torch finds no CUDA device")
    if distributed and str(device) == "cuda":
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device(device)
