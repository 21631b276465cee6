"""The keywords of `fit` that say how it runs. No search chooses them, and no file holds them."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch

from pyro_mcd._utils.checks import check_count, check_positive
from pyro_mcd._utils.writing import PathLike
from pyro_mcd.settings.keywords import check_keywords, keyword, one_of


@dataclass(frozen=True, kw_only=True, eq=False)
class Options:
    standardise: bool | None = keyword(
        "whether the network sees inputs and real targets with mean 0 and spread 1. By default it "
        "does, except for the inputs of a network that has embeddings, frozen weights or running "
        "statistics.",
        one_of(True, False, None),
    )
    equal_budget: bool = keyword(
        "whether the search tries a fixed number of candidates, however few the guide has of its "
        "own. `compare` sets it, so that no guide wins by being tuned more.",
        one_of(True, False),
        default=False,
    )
    seed: int = keyword(
        "fixes every random choice. Global random states are left as they were.",
        partial(check_count, minimum=0),
        default=0,
    )
    device: str | torch.device = keyword(
        '"auto" takes CUDA if there is one; with `model`, the CPU.', default="auto"
    )
    compile: bool | Literal["auto"] = keyword(
        'whether to compile the step; "auto" does when it pays.',
        one_of(True, False, "auto"),
        default="auto",
    )
    precision: Literal["full", "bf16"] = keyword(
        '"bf16" runs the matrix products of the network in bfloat16.',
        one_of("full", "bf16"),
        default="full",
    )
    distributed: bool = keyword(
        "whether to share each batch among the processes of `torchrun`.", default=False
    )
    checkpoint: PathLike | None = keyword(
        "a file in which to keep the progress. If it exists, the fit resumes from it."
    )
    checkpoint_seconds: float = keyword(
        "the least time between two writes of that file.", check_positive, default=60.0
    )
    progress: bool | None = keyword(
        "whether to show a bar; by default, in terminals and notebooks."
    )

    def __post_init__(self) -> None:
        check_keywords(self)
