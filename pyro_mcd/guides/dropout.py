"""Dropout as a guide."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from pyro_mcd._utils.checks import check_choice, check_known, check_positive, check_rate
from pyro_mcd._utils.notices import notify
from pyro_mcd._utils.plain import Tensors
from pyro_mcd.family.row_mixture import KLForm
from pyro_mcd.guides.base import DEFAULT_SCALE, LATENT_SCALE, RowGuide
from pyro_mcd.guides.factor import Factor
from pyro_mcd.guides.roles import ROLES, SiteRole
from pyro_mcd.guides.sites import Initialiser, Site
from pyro_mcd.guides.uses import Rows

DEFAULT_RATE = 0.05


class AutoDropout(RowGuide):
    r"""MC dropout as a guide for any Pyro model.

    Each row w of a network's weight matrices follows a `RowMixture`, whose mean m is trained while
    its rate p and its width σ stay fixed:

    .. math::

        q(w) = (1 - p) \, \mathcal{N}(w; m, \sigma^2) + p \, \mathcal{N}(w; 0, \sigma^2)

    A row is the weights that leave one input unit. It lies along the last axis of a matrix that is
    used as `x @ w`, and along the first axis of `nn.Linear.weight`. Biases are narrow and are
    never dropped. Every other latent variable gets a Gaussian with a learned scale. The guide
    tells these roles apart by what the model does with each site, and `summary` shows the result.

    The parameters live on the guide and not in Pyro's store, so save them with `state_dict`.

    Args:
        model: a Pyro model, which may be a function, a `PyroModule` or a `BNN`.
        drop_rate: p, the probability of dropping a row. Give one rate for all the matrices, or a
            mapping by site name, in which case the other matrices get 0.05. If you name a vector,
            its elements are dropped one by one.
        scale: σ, the fixed standard deviation of both Gaussians.
        kl: the form of the KL, which is "analytic" or "exact", as in `RowMixture`.
        row_dims: a mapping from a site's name to the axes along which one of its rows extends. It
            overrides the guide's own choice.
        roles: a mapping from a site's name to "weight", "bias" or "latent". It overrides the
            guide's own choice.
        create_plates: a function of the model's arguments that returns its plates, as for Pyro's
            autoguides. It is needed if the model is given the rows that a plate subsamples.
        init_loc_fn: a function that gives each site its starting value, as for Pyro's autoguides.

    Examples:
        >>> import pyro_mcd as mcd
        >>> import pyro, torch
        >>> pyro.set_rng_seed(0)
        >>> x = torch.randn(100, 2)
        >>> y = 3 * x[:, 0] + 0.5 * torch.randn(100)
        >>> model = mcd.BNN(torch.nn.Linear(2, 1), data_size=100)
        >>> guide = mcd.AutoDropout(model, drop_rate=0.01)
        >>> adam, elbo = pyro.optim.Adam({"lr": 0.03}), pyro.infer.TraceMeanField_ELBO()
        >>> svi = pyro.infer.SVI(model, guide, adam, elbo)
        >>> losses = [svi.step(x, y) for _ in range(300)]
        >>> round(guide.median()["net.weight"][0, 0].item())  # The true slope is 3.
        3
    """

    def __init__(
        self,
        model: Callable[..., Any],
        drop_rate: float | Mapping[str, float] = DEFAULT_RATE,
        *,
        scale: float = DEFAULT_SCALE,
        kl: KLForm = "analytic",
        row_dims: Mapping[str, int | tuple[int, ...]] | None = None,
        roles: Mapping[str, SiteRole] | None = None,
        create_plates: Callable[..., Any] | None = None,
        init_loc_fn: Initialiser | None = None,
    ) -> None:
        super().__init__(model, create_plates, init_loc_fn)
        self._roles = dict(roles or {})
        for name, role in self._roles.items():
            check_choice(f"roles[{name!r}]", role, ROLES)
        check_choice("kl", kl, ("analytic", "exact"))
        self._rates: dict[str, float] = {}
        self._default_rate = DEFAULT_RATE
        if isinstance(drop_rate, Mapping):
            self._rates = {k: check_rate(f"drop_rate[{k!r}]", v) for k, v in drop_rate.items()}
        else:
            self._default_rate = check_rate("drop_rate", drop_rate)
        self._scale = check_positive("scale", scale)
        self._kl: KLForm = kl
        self._row_dims = dict(row_dims or {})
        self._setup_if_declared()

    def make_factors(self, sites: list[Site]) -> list[Factor]:
        names = [site.name for site in sites]
        check_known("drop_rate", self._rates, names)
        check_known("row_dims", self._row_dims, names)
        check_known("roles", self._roles, names)
        factors = [self._factor(site) for site in sites]
        if self._default_rate and not self._rates and not any(f.drops for f in factors):
            notify(
                f"AutoDropout found no weight matrix among the sites {names}, so nothing is "
                "dropped. To drop a site, name it: drop_rate={name: rate}."
            )
        return factors

    def _factor(self, site: Site) -> Factor:
        rate = self._rates.get(site.name)
        asked = bool(rate) or site.name in self._row_dims
        role = self._roles.get(site.name, "weight" if asked else site.role)
        if role != "latent" and site.is_bound:
            raise ValueError(f"cannot drop site {site.name!r}: it is constrained or subsampled")
        if role != "weight" and asked:
            raise ValueError(f"site {site.name!r} has the role {role!r}, so it cannot be dropped")
        site = replace(site, role=role)
        if role == "latent":
            return Factor(site, LATENT_SCALE, learn_scale=True)
        if site.name in self._row_dims:
            site = replace(site, rows=Rows(self._given_rows(site)))
        if role == "bias" or not (site.rows.dims or asked):
            return self.bias_factor(site)
        return self.dropped_factor(site, self._default_rate if rate is None else rate)

    def factor_for_state(self, factor: Factor, saved: Tensors) -> Factor:
        site = replace(factor.site, initial=factor.loc.detach())
        if site.is_bound or (site.role == "weight" and site.rows.dims):
            return factor
        if saved.keys() & {"drop_rate", "rate_logit"}:
            rate = DEFAULT_RATE if "rate_logit" in saved else 0.0
            earlier = self.dropped_factor(replace(site, role="weight"), rate)
        else:
            earlier = self.bias_factor(replace(site, role="bias"))
        if earlier.state_dict().keys() != saved.keys():
            return factor
        earlier.loc = factor.loc  # An optimiser may hold it already.
        return earlier

    def dropped_factor(self, site: Site, rate: float) -> Factor:
        return Factor(site, self._scale, learn_scale=False, drop_rate=rate, kl=self._kl)

    def bias_factor(self, site: Site) -> Factor:
        return Factor(site, self._scale, learn_scale=False)

    def rescale(self) -> None:
        """Divide the kept rows by 1 − p, in place, as `nn.Dropout` does.

        The mean of each weight then equals what its kept value was before.
        """
        rates = self.drop_rates()
        for factor in self._factors():
            factor.loc.data /= 1 - rates.get(factor.site.name, 0.0)

    def _given_rows(self, site: Site) -> tuple[int, ...]:
        given, ndim = self._row_dims[site.name], site.initial.dim()
        dims = (given,) if isinstance(given, int) else tuple(given)
        if not all(-ndim <= dim < ndim for dim in dims):
            raise ValueError(f"row_dims[{site.name!r}] is {given}, but the site has {ndim} axes")
        return tuple(sorted({dim % ndim - ndim for dim in dims}))
