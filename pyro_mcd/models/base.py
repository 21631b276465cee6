"""What training and prediction ask of a Pyro model, whoever wrote it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

import pandas as pd
import torch
from torch import Tensor, nn

from pyro_mcd.guides.fitted import FittedGuide, Sampler
from pyro_mcd.guides.sites import Initialiser, Site
from pyro_mcd.models.batch import Batch


class Model(nn.Module):
    """Called as `model(x, y)`. A batch of B rows counts `data_size` / B times."""

    sites: dict[str, Any]
    data_size: Tensor | None
    # Whether it is the user's code, seen to give the same twice. A faster step must then match it.
    is_hand_written: ClassVar[bool] = False

    @property
    def device(self) -> torch.device:
        raise NotImplementedError

    @property
    def weight_count(self) -> int:
        """How many of its numbers are random."""
        raise NotImplementedError

    @property
    def is_built_in(self) -> bool:
        """Whether all its code is known to take the same path, whatever the tensors hold."""
        return False

    def latent_sites(self, initialiser: Initialiser | None = None) -> list[Site]:
        raise NotImplementedError

    def state(self) -> list[Tensor]:
        """Every parameter and buffer that the model's density depends on."""
        return [*self.parameters(), *self.buffers()]

    def warming_up(self, share: Tensor) -> AbstractContextManager[None]:
        return nullcontext()

    def stop_warming_up(self, share: Tensor | None) -> None:
        """Keep the likelihood as it was at this share of its warm-up. None lets it go on."""

    def prior_sampler(self, seed: int) -> Sampler:
        raise NotImplementedError

    def as_argument(self, x: Batch) -> Batch:
        """Encoded rows in the form that a call takes."""
        raise NotImplementedError

    def site_axes(self, weights: bool) -> dict[str, list[str]]:
        """The names of each latent site's axes. A network's sites come only with `weights`."""
        raise NotImplementedError

    def summary_under(self, guide: FittedGuide, per_example: Sequence[str] | None) -> pd.DataFrame:
        """What each site got. `per_example` names those that training drew for each example."""
        raise NotImplementedError
