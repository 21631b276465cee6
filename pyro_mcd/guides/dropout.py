"""Dropout as a guide."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pyro_mcd._utils.checks import check_choice, check_known, check_positive
from pyro_mcd._utils.notices import notify
from pyro_mcd._utils.plain import within
from pyro_mcd.family.row_mixture import KLForm
from pyro_mcd.guides.auto import AutoFamily
from pyro_mcd.guides.roles import ROLES, SiteRole
from pyro_mcd.guides.row_family import DEFAULT_SCALE, LATENT_SCALE, RowFamily
from pyro_mcd.guides.sites import Initialiser, Site
from pyro_mcd.guides.uses import Rows

DEFAULT_RATE = 0.05


class AutoDropout(AutoFamily):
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
        create_plates, init_loc_fn: as for `AutoFamily`.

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

    has_drop_rate = True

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
        self._roles, self._row_dims = dict(roles or {}), dict(row_dims or {})
        for name, role in self._roles.items():
            check_choice(f"roles[{name!r}]", role, ROLES)
        check_choice("kl", kl, ("analytic", "exact"))
        self._scale, self._kl = check_positive("scale", scale), kl
        super().__init__(
            model, RowFamily, drop_rate, create_plates=create_plates, init_loc_fn=init_loc_fn
        )

    def check_sites(self, sites: Sequence[Site]) -> None:
        super().check_sites(sites)
        names = [site.name for site in sites]
        check_known("row_dims", self._row_dims, names)
        check_known("roles", self._roles, names)
        if self.usual_rate and not any(self._as_asked(site)[1] for site in sites):
            notify(
                f"AutoDropout found no weight matrix among the sites {names}, so nothing is "
                "dropped. To drop a site, name it: drop_rate={name: rate}."
            )

    def family_for(self, site: Site) -> RowFamily:
        usual = DEFAULT_RATE if self.usual_rate is None else self.usual_rate
        site, drops = self._as_asked(site)
        return self._for_role(site, self.named_rates.get(site.name, usual) if drops else None)

    def _as_asked(self, site: Site) -> tuple[Site, bool]:
        """With the role and the rows that the user gave it, and whether it is dropped."""
        asked = bool(self.named_rates.get(site.name)) or site.name in self._row_dims
        role = self._roles.get(site.name, "weight" if asked else site.role)
        if role != "latent" and site.is_bound:
            raise ValueError(f"cannot drop site {site.name!r}: it is constrained or subsampled")
        if role != "weight" and asked:
            raise ValueError(f"site {site.name!r} has the role {role!r}, so it cannot be dropped")
        rows = Rows(self._given_rows(site)) if site.name in self._row_dims else site.rows
        return replace(site, role=role, rows=rows), role == "weight" and bool(rows.dims or asked)

    def _for_role(self, site: Site, rate: float | None) -> RowFamily:
        if site.role == "latent":
            return RowFamily(site, LATENT_SCALE, learn_scale=True)
        return RowFamily(
            site,
            self._scale,
            learn_scale=self.learns_scales,
            drop_rate=rate,
            learn_rate=self.learns_drop_rate and bool(rate),
            kl="analytic" if rate is None else self._kl,
        )

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *rest: Any) -> None:
        """A site that could have either role takes the one with which it was saved."""
        for key, family in list[Any](self.factors.items()):
            saved, site = within(state_dict, f"{prefix}factors.{key}.").keys(), family.site
            is_matrix = site.role == "weight" and site.rows.dims
            if saved == family.state_dict().keys() or site.is_bound or is_matrix:
                continue
            rate = DEFAULT_RATE if "rate_logit" in saved else 0.0 if "drop_rate" in saved else None
            other = self._for_role(replace(site, role="bias" if rate is None else "weight"), rate)
            if other.state_dict().keys() == saved:
                other.loc = family.loc  # An optimiser may hold it already.
                self.factors[key] = other
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def rescale(self) -> None:
        """Divide the kept rows by 1 − p, in place, as `nn.Dropout` does.

        The mean of each weight then equals what its kept value was before.
        """
        families = self.families()
        for site, rate in self.drop_rates().items():
            families[site].get_parameter("loc").data /= 1 - rate

    def _given_rows(self, site: Site) -> tuple[int, ...]:
        given, ndim = self._row_dims[site.name], site.start.dim()
        dims = (given,) if isinstance(given, int) else tuple(given)
        if not all(-ndim <= dim < ndim for dim in dims):
            raise ValueError(f"row_dims[{site.name!r}] is {given}, but the site has {ndim} axes")
        return tuple(sorted({dim % ndim - ndim for dim in dims}))
