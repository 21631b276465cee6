"""The mean-field Gaussian guide."""

from collections.abc import Callable
from typing import Any

from pyro_mcd._utils.checks import check_positive
from pyro_mcd.guides.base import DEFAULT_SCALE, LATENT_SCALE, RowGuide
from pyro_mcd.guides.factor import Factor
from pyro_mcd.guides.sites import Initialiser, Site


class AutoMeanField(RowGuide):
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
        create_plates, init_loc_fn: as for `AutoDropout`.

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

    def __init__(
        self,
        model: Callable[..., Any],
        *,
        init_scale: float | None = None,
        create_plates: Callable[..., Any] | None = None,
        init_loc_fn: Initialiser | None = None,
    ) -> None:
        super().__init__(model, create_plates, init_loc_fn)
        self._scale = init_scale if init_scale is None else check_positive("init_scale", init_scale)
        self._setup_if_declared()

    def make_factors(self, sites: list[Site]) -> list[Factor]:
        return [Factor(site, self._scale or _start(site), learn_scale=True) for site in sites]


def _start(site: Site) -> float:
    return LATENT_SCALE if site.role == "latent" else DEFAULT_SCALE
