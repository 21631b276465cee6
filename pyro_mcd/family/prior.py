"""The Gaussian prior over a layer's weights."""

from collections.abc import Sequence
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor


class CentredNormal(dist.Independent):
    """N(0, scale² I) over one tensor of weights.

    It is an ordinary `Normal(...).to_event()` to Pyro. The KL of a row mixture reads its one
    `scale`, and so does no work per weight on the prior's side.
    """

    _validate_args = False  # Pyro's property of this name would build `base_dist`.

    def __init__(self, scale: Tensor, shape: Sequence[int]) -> None:
        self.scale = scale
        self.reinterpreted_batch_ndims = len(shape)
        torch.distributions.Distribution.__init__(
            self, event_shape=torch.Size(shape), validate_args=False
        )

    @property
    def base_dist(self) -> Any:
        # Built on demand: a training step needs the scale only.
        normal = dist.Normal(torch.zeros_like(self.scale), self.scale)
        return normal.expand(self.batch_shape + self.event_shape)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "CentredNormal":
        expanded = CentredNormal(self.scale, self.event_shape)
        expanded._batch_shape = torch.Size(batch_shape)
        return expanded
