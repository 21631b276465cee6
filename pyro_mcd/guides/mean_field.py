"""The mean-field Gaussian guide."""

from collections.abc import Callable
from functools import partial
from typing import Any

from pyro_mcd._utils.checks import check_positive
from pyro_mcd.guides.auto import AutoFamily
from pyro_mcd.guides.row_family import DEFAULT_SCALE, LATENT_SCALE, RowFamily
from pyro_mcd.guides.sites import Initialiser, Site


class AutoMeanField(AutoFamily):
    r"""A guide that gives every weight an independent Gaussian.

    .. math::

        q(w) = \prod_k \mathcal{N}(w_k; m_k, \sigma_k^2)

    Both the means m and the standard deviations σ are trained. This is the `RowMixture` with a
    drop rate of 0. Its KL from a Gaussian prior is analytic, and it starts where `AutoDropout`
    starts, so the two can be compared fairly.

    Args:
        model: a Pyro model, which may be a function, a `PyroModule` or a `BNN`.
        init_scale: the starting value of every σ. By default it is 0.001 for a network's weights
            and biases, and 0.1 for other latent variables.
        create_plates, init_loc_fn: as for `AutoFamily`.

    Examples:
        >>> import pyro_mcd as mcd
        >>> import pyro, torch
        >>> pyro.set_rng_seed(0)
        >>> x = torch.randn(100, 2)
        >>> y = 3 * x[:, 0] + 0.5 * torch.randn(100)
        >>> model = mcd.BNN(torch.nn.Linear(2, 1), data_size=100)
        >>> guide = mcd.AutoMeanField(model)
        >>> adam, elbo = pyro.optim.Adam({"lr": 0.03}), pyro.infer.TraceMeanField_ELBO()
        >>> svi = pyro.infer.SVI(model, guide, adam, elbo)
        >>> losses = [svi.step(x, y) for _ in range(300)]
        >>> round(guide.median()["net.weight"][0, 0].item())  # The true slope is 3.
        3
    """

    learns_scales = True

    def __init__(
        self,
        model: Callable[..., Any],
        *,
        init_scale: float | None = None,
        create_plates: Callable[..., Any] | None = None,
        init_loc_fn: Initialiser | None = None,
    ) -> None:
        scale = None if init_scale is None else check_positive("init_scale", init_scale)
        family = partial(_gaussian, scale=scale)
        super().__init__(model, family, create_plates=create_plates, init_loc_fn=init_loc_fn)


def _gaussian(site: Site, scale: float | None) -> RowFamily:
    usual = LATENT_SCALE if site.role == "latent" else DEFAULT_SCALE
    return RowFamily(site, scale or usual, learn_scale=True)
