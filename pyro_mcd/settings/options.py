"""The keywords of `fit` that say how it runs. No search chooses them, and no file holds them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch

from pyro_mcd._utils.checks import check_count, check_positive
from pyro_mcd._utils.writing import PathLike
from pyro_mcd.inference.run import Run
from pyro_mcd.settings.keywords import check_keywords, keyword, one_of


def _check_callback(name: str, callback: Any) -> None:
    if not callable(callback):
        raise TypeError(f"{name} must be a function of the step and the scores, got {callback!r}")


@dataclass(frozen=True, kw_only=True, eq=False)
class Options:
    standardise: bool | None = keyword(
        "whether the network sees inputs and real targets with mean 0 and spread 1. By default it "
        "does, except that your own network gets arrays of inputs as they are, and its targets too "
        "if its outputs are already in their units.",
        one_of(True, False, None),
    )
    equal_budget: bool = keyword(
        "whether the search tries a fixed number of candidates, however few the guide has of its "
        "own. `compare` sets it, so that no guide wins by being tuned more.",
        one_of(True, False),
        default=False,
    )
    seed: int = keyword(
        "the seed of every random choice.",
        partial(check_count, minimum=0),
        default=0,
    )
    device: str | torch.device = keyword(
        "where to train. 'auto' takes CUDA if there is a GPU, except that a `model` stays on the "
        "CPU.",
        default="auto",
    )
    compile: bool | Literal["auto"] = keyword(
        "whether to compile the training step. 'auto' does so when it would save time.",
        one_of(True, False, "auto"),
        default="auto",
    )
    precision: Literal["full", "bf16"] = keyword(
        "the precision of the network's matrix products. 'full' leaves them as they are, and "
        "'bf16' runs them in bfloat16.",
        one_of("full", "bf16"),
        default="full",
    )
    per_example: bool | Literal["auto"] = keyword(
        "whether each example of a batch gets its own draw of a network's weights in training, "
        "which makes the gradient less noisy. 'auto' shares a draw in mean-field's large layers, "
        "whose work it would double. The objective is the same either way.",
        one_of(True, False, "auto"),
        default="auto",
    )
    distributed: bool = keyword(
        "whether to share each batch among the processes of `torchrun`.", default=False
    )
    checkpoint: PathLike | None = keyword(
        "a file in which to keep the progress. If it exists, the fit resumes from it."
    )
    checkpoint_seconds: float = keyword(
        "the least time between two writes of that file, in seconds.", check_positive, default=60.0
    )
    callback: Callable[[int, dict[str, float]], Any] | None = keyword(
        "a function that is called as `callback(step, scores)` every 100 steps of the final fit, "
        "or more often if steps are expensive. If it returns True, training stops there.",
        _check_callback,
    )
    progress: bool | None = keyword(
        "whether to show a progress bar. By default it shows in terminals and notebooks."
    )

    def __post_init__(self) -> None:
        check_keywords(self)

    @property
    def run(self) -> Run:
        same = "progress", "callback", "equal_budget", "per_example"
        return Run(self.compile, self.precision == "bf16", **{n: getattr(self, n) for n in same})
