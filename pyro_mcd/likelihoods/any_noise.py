"""One likelihood that can be any of the noise models that a search tries."""

from typing import Any, Self

import torch

from pyro_mcd.likelihoods.base import Likelihood
from pyro_mcd.likelihoods.heteroscedastic import HeteroscedasticT


class AnyNoise(HeteroscedasticT):
    """Stands in for each noise model by its tensors alone, so that candidates can share a step."""

    GAUSSIAN_DF = 1e4

    def __init__(self, df: float = GAUSSIAN_DF, span: float = 0.0) -> None:
        super().__init__(df)
        self.register_buffer("span_in_use", torch.tensor(span))

    @classmethod
    def like(cls, model: Likelihood) -> Self:
        return cls(getattr(model, "fixed_df", cls.GAUSSIAN_DF), getattr(model, "span", 0.0))

    def current_span(self) -> Any:
        return self.span_in_use
