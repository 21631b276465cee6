"""A row mixture whose rate can be learned."""

import torch
from torch import Tensor

from pyro_mcd.family.row_mixture import RowMixture


class RelaxedRowMixture(RowMixture):
    """The same distribution, whose draws pass the rate a straight-through gradient.

    Masks stay exactly 0 or 1, so the ELBO's value and the weights' gradients are unbiased. The
    rate's true gradient, f(0) − f(1), is estimated by the trapezoid rule, −(f′(0) + f′(1)) / 2,
    which is exact for a loss f that is quadratic in the mask. This is the mean of the
    straight-through Concrete gradient as its temperature goes to zero, without its noise.
    """

    def keep(self, uniform: Tensor) -> Tensor:
        p, fixed = self.row_rate, self.row_rate.detach()
        kept = uniform >= fixed
        return kept + (fixed - p) / (2 * torch.where(kept, 1 - fixed, fixed))
