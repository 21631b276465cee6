"""The guide that learns both its scales and its drop rates."""

from collections.abc import Callable, Mapping
from typing import Any

from pyro_mcd.guides.dropout import DEFAULT_RATE, AutoDropout
from pyro_mcd.guides.roles import SiteRole
from pyro_mcd.guides.row_family import DEFAULT_SCALE
from pyro_mcd.guides.sites import Initialiser


class AutoMixture(AutoDropout):
    r"""A guide that learns both a standard deviation for each weight and a rate for each site.

    .. math::

        q(w) = (1 - p) \, \mathcal{N}(w; m, \sigma^2) + p \, \mathcal{N}(w; 0, \sigma^2)

    Here w is one row of weights, and its mean m, its standard deviations σ and the rate p are all
    trained. Mean-field is the limit as p goes to 0, and dropout is the limit as σ does. The guide
    uses the exact KL, so its ELBO is a true bound, and can be compared with that of mean-field.

    Args:
        model: a Pyro model, which may be a function, a `PyroModule` or a `BNN`.
        drop_rate: the rate to start from, for all the matrices or by site name. A rate of 0 is not
            learned.
        init_scale: the starting value of σ for a network's weights and biases.
        row_dims, roles, create_plates, init_loc_fn: as for `AutoDropout`.

    Examples:
        >>> import pyro_mcd as mcd
        >>> import pyro, torch
        >>> pyro.set_rng_seed(0)
        >>> x = torch.randn(100, 2)
        >>> y = 3 * x[:, 0] + 0.5 * torch.randn(100)
        >>> model = mcd.BNN(torch.nn.Linear(2, 1), data_size=100)
        >>> guide = mcd.AutoMixture(model, drop_rate=0.3, init_scale=0.001)
        >>> adam, elbo = pyro.optim.Adam({"lr": 0.03}), pyro.infer.TraceMeanField_ELBO()
        >>> svi = pyro.infer.SVI(model, guide, adam, elbo)
        >>> losses = [svi.step(x, y) for _ in range(300)]
        >>> learned = guide.summary().loc["net.weight"]
        >>> print(learned["drop_rate"] < 0.3, learned["mean_scale"] > 0.001)
        True True
    """

    learns_drop_rate = learns_scales = True

    def __init__(
        self,
        model: Callable[..., Any],
        drop_rate: float | Mapping[str, float] = DEFAULT_RATE,
        *,
        init_scale: float = DEFAULT_SCALE,
        row_dims: Mapping[str, int | tuple[int, ...]] | None = None,
        roles: Mapping[str, SiteRole] | None = None,
        create_plates: Callable[..., Any] | None = None,
        init_loc_fn: Initialiser | None = None,
    ) -> None:
        super().__init__(
            model,
            drop_rate,
            scale=init_scale,
            kl="exact",
            row_dims=row_dims,
            roles=roles,
            create_plates=create_plates,
            init_loc_fn=init_loc_fn,
        )
