"""A guide for any Pyro model, made of one `Family` for each latent site."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self, cast

import pandas as pd
import pyro
import torch
from pyro.infer.autoguide import AutoGuide
from pyro.poutine.runtime import _inspect
from torch import Tensor, nn
from torch.distributions import Transform

from pyro_mcd._utils.checks import check_fraction, check_known, check_rate
from pyro_mcd._utils.devices import generator_for
from pyro_mcd._utils.global_state import seeded, spawn_seed
from pyro_mcd._utils.names import class_name
from pyro_mcd._utils.notices import notify
from pyro_mcd._utils.plain import Plain, Tensors, named_tensors, prefixed, within
from pyro_mcd.family.drawing import draw, mean_of, quantile_of
from pyro_mcd.family.noise import TorchNoise
from pyro_mcd.guides.family import Family
from pyro_mcd.guides.fitted import FittedGuide, Sampler
from pyro_mcd.guides.params import local_param
from pyro_mcd.guides.site_distribution import at_site, check_family, naming
from pyro_mcd.guides.sites import Initialiser, Site, find_sites


class AutoFamily(FittedGuide, AutoGuide):
    """A guide for any Pyro model, which gives each latent site an independent `Family`.

    The built-in guides are subclasses of it. The parameters live on the guide and not in Pyro's
    store, so save them with `state_dict`. The guide of a `BNN` has them at once. Any other gets
    them on its first call, or from `setup`.

    Args:
        model: a Pyro model, which may be a function, a `PyroModule` or a `BNN`.
        family: a subclass of `Family`, or any function from a `Site` to a family.
        drop_rate: for a family that takes one, the rate of all the matrices, or a mapping by site
            name. Other sites get 0.
        create_plates: a function of the model's arguments that returns its plates, as for Pyro's
            autoguides. It is needed if the model is given the rows that a plate subsamples.
        init_loc_fn: a function that gives each site its starting value, as for Pyro's autoguides.

    Examples:
        >>> import pyro_mcd as mcd
        >>> import pyro, torch
        >>> class Wide(mcd.Family):
        ...     def __init__(self, site):
        ...         super().__init__(site)
        ...         self.loc = torch.nn.Parameter(site.start.clone())
        ...
        ...     def forward(self):
        ...         return pyro.distributions.Laplace(self.loc, 0.1)
        >>> guide = mcd.AutoFamily(mcd.BNN(torch.nn.Linear(3, 2)), Wide)
        >>> guide()["net.weight"].shape
        torch.Size([2, 3])
    """

    # What `fit` may assume of a subclass. `Family` describes them.
    has_drop_rate: ClassVar[bool] = False
    learns_drop_rate: ClassVar[bool] = False
    learns_scales: ClassVar[bool] = False
    is_point: ClassVar[bool] = False

    is_pure = True

    # `AutoGuideList` asks only an `AutoGuide` for its medians. These would use the global store.
    __call__, __getattr__ = nn.Module.__call__, nn.Module.__getattr__
    __setattr__, __delattr__ = nn.Module.__setattr__, nn.Module.__delattr__

    def __init__(
        self,
        model: Callable[..., Any],
        family: Callable[..., Family],
        drop_rate: float | Mapping[str, float] | None = None,
        *,
        create_plates: Callable[..., Any] | None = None,
        init_loc_fn: Initialiser | None = None,
    ) -> None:
        if not callable(model):
            raise TypeError(f"model must be a Pyro model, which is callable, got {model!r}")
        if isinstance(family, nn.Module) or not callable(family):
            raise TypeError(f"family must be a subclass of Family, got {family!r}")
        super().__init__(model, create_plates=create_plates)
        self.family, self.init_loc_fn = family, init_loc_fn
        # The rates that were given by name, and that of any other matrix.
        self.named_rates: dict[str, float] = {}
        self.usual_rate: float | None = None
        if isinstance(drop_rate, Mapping):
            self.named_rates = {k: check_rate(f"drop_rate[{k!r}]", v) for k, v in drop_rate.items()}
        elif drop_rate is not None:
            self.usual_rate = check_rate("drop_rate", drop_rate)
        self.factors = nn.ModuleDict()
        self.is_set_up = False
        self._waiting_state: dict[str, Any] | None = None
        if hasattr(model, "latent_sites"):
            self._build(model.latent_sites(init_loc_fn))

    def __getstate__(self) -> dict[str, Any]:
        # Pyro's own forgets the model. A list that holds this guide sets `master` again.
        return {**vars(self), "master": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state)

    def family_for(self, site: Site) -> Family:
        if self.usual_rate is None and not self.named_rates:
            return self.family(site)
        usual = self.usual_rate if site.role == "weight" and site.rows.dims else None
        return self.family(site, drop_rate=self.named_rates.get(site.name, usual or 0.0))

    def check_sites(self, sites: Sequence[Site]) -> None:
        check_known("drop_rate", self.named_rates, [site.name for site in sites])

    def setup(self, *args: Any, **kwargs: Any) -> Self:
        """Create the guide's parameters, if they do not exist yet.

        The first call of the guide does this too, and the guide of a `BNN` has them from the
        start. You need it only to reach the parameters before training, as a torch optimiser does.

        Args:
            args, kwargs: the model's arguments.

        Returns:
            The guide itself.

        Examples:
            >>> import pyro_mcd as mcd
            >>> import pyro, torch
            >>> from pyro.distributions import Normal
            >>> def model(y):
            ...     pyro.sample("y", Normal(pyro.sample("mean", Normal(0.0, 1.0)), 1.0), obs=y)
            >>> guide = mcd.AutoMeanField(model).setup(torch.tensor(1.0))
            >>> len(list(guide.parameters()))  # A mean and a scale.
            2
        """
        if not self.is_set_up:
            sites = find_sites(self.model, args, kwargs, self.init_loc_fn)
            self._check_plates_and_scales(sites)
            self._build(sites)
        return self

    def _build(self, sites: list[Site]) -> None:
        self.check_sites(sites)
        for site in sites:
            self.put(site, self.family_for)
        self.is_set_up = True
        if self._waiting_state is not None:
            state, self._waiting_state = self._waiting_state, None
            self.load_state_dict(state)

    @torch.inference_mode(False)
    def put(self, site: Site, make: Callable[[Site], Family]) -> Family:
        """Give a site the family that `make` builds, on its own copy of the starting values."""
        with naming(site):
            family = make(replace(site, start=site.start.detach().clone()))
        check_family(family, site)
        family.site = replace(family.site, start=site.start)
        self.factors[_key(site.name)] = family
        return family

    def _check_plates_and_scales(self, sites: list[Site]) -> None:
        for site in sites:
            for plate in site.plates:
                if plate.model_picks_rows and self.create_plates is None and self.master is None:
                    raise ValueError(
                        f"site {site.name!r} is in the plate {plate.name!r}, whose rows the model "
                        "is given. Pass create_plates= so that the guide uses the same rows or, "
                        "if the site is a weight, sample it outside the plate."
                    )
        scaled = [site.name for site in sites if site.scaled_by_model]
        if scaled and (torch.as_tensor(_inspect()["scale"]) == 1).all():
            notify(
                f"The model scales the sites {scaled}, but TraceMeanField_ELBO takes a KL's scale "
                "from the guide only. Wrap the guide in the same poutine.scale."
            )

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Sample every latent site. This is what calling the guide does.

        Args:
            args, kwargs: the model's arguments.

        Returns:
            A dict from each site's name to one draw, which has the site's shape.
        """
        self.setup(*args, **kwargs)
        plates = {} if self.master is None else self.master().plates
        if self.create_plates is not None:
            given = self.create_plates(*args, **kwargs)
            plates = {p.name: p for p in ([given] if isinstance(given, pyro.plate) else given)}
        values = {}
        for name, family in self.families().items():
            if not family.site.plates:
                values[name] = _sample(family)
                continue
            for plate in family.site.plates:
                if plate.name not in plates:
                    plates[plate.name] = pyro.plate(
                        plate.name, plate.size, plate.batch_size, dim=plate.dim
                    )
            with ExitStack() as stack:
                for plate in family.site.plates:
                    stack.enter_context(plates[plate.name])
                values[name] = _sample(family)
        return values

    def distributions(self) -> dict[str, Any]:
        """Give the approximate posterior of each site.

        Returns:
            A dict from each site's name to its Pyro distribution.

        Examples:
            >>> import pyro_mcd as mcd
            >>> import torch
            >>> guide = mcd.AutoDropout(mcd.BNN(torch.nn.Linear(3, 2)), drop_rate=0.25)
            >>> q = guide.distributions()["net.weight"]
            >>> type(q).__name__, q.sample().shape
            ('RowMixture', torch.Size([2, 3]))
        """
        return {name: at_site(family(), family.site) for name, family in self.families().items()}

    def median(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Give the posterior median of every element of every site.

        Args:
            args, kwargs: the model's arguments, which are needed only before the guide is set up.

        Returns:
            A dict from each site's name to a tensor of the site's shape.

        Examples:
            >>> import pyro_mcd as mcd
            >>> import torch
            >>> guide = mcd.AutoDropout(mcd.BNN(torch.nn.Linear(3, 2)), drop_rate=0.25)
            >>> guide.median()["net.weight"].shape
            torch.Size([2, 3])
        """
        return {site: values[0] for site, values in self.quantiles([0.5], *args, **kwargs).items()}

    def quantiles(self, quantiles: Sequence[float], *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Give posterior quantiles of every element of every site.

        Those of a weight that can be dropped are its mixture's, so a low or high one may be near
        zero.

        Args:
            quantiles: the probabilities, each between 0 and 1.
            args, kwargs: the model's arguments, which are needed only before the guide is set up.

        Returns:
            A dict from each site's name to a tensor of the site's shape, with a leading axis for
            the quantiles.

        Examples:
            >>> import pyro_mcd as mcd
            >>> import torch
            >>> guide = mcd.AutoDropout(mcd.BNN(torch.nn.Linear(3, 2)), drop_rate=0.25)
            >>> guide.quantiles([0.05, 0.5, 0.95])["net.bias"].shape
            torch.Size([3, 2])
        """
        levels = [check_fraction("a quantile", float(level)) for level in quantiles]
        if args or kwargs:
            self.setup(*args, **kwargs)
        return {
            name: torch.stack([quantile_of(q, level) for level in levels])
            for name, q in self._snapshots().items()
        }

    def summary(self) -> pd.DataFrame:
        """Show which distribution each site has been given.

        Returns:
            A DataFrame with a row for each site. It gives the site's `shape`, `plates` and `role`,
            its `family`, whether its `scale` is learned, its `mean_scale` and its `drop_rate`.

        Examples:
            >>> import pyro_mcd as mcd
            >>> import torch
            >>> guide = mcd.AutoDropout(mcd.BNN(torch.nn.Linear(3, 2)), drop_rate=0.25)
            >>> guide.summary()["family"].to_dict()
            {'net.weight': 'row mixture', 'net.bias': 'Gaussian'}
        """
        rows = {
            name: {
                "shape": tuple(family.site.start.shape),
                "plates": tuple(plate.name for plate in family.site.plates),
                "role": family.site.role,
                **family.describe(),
                "drop_rate": family.current_drop_rate() or 0.0,
            }
            for name, family in self.families().items()
        }
        return pd.DataFrame.from_dict(rows, orient="index").rename_axis("site")

    def drop_rates(self) -> dict[str, float]:
        """Give the current drop rates.

        Returns:
            A dict from the name of each site that has a rate to that rate.

        Examples:
            >>> import pyro_mcd as mcd
            >>> import torch
            >>> guide = mcd.AutoDropout(mcd.BNN(torch.nn.Linear(3, 2)), drop_rate=0.25)
            >>> guide.drop_rates()
            {'net.weight': 0.25}
        """
        rates = {name: family.current_drop_rate() for name, family in self.families().items()}
        return {name: rate for name, rate in rates.items() if rate is not None}

    def families(self) -> dict[str, Family]:
        """By their sites' names."""
        self._require_setup()
        return {f.site.name: f for f in cast(Iterator[Family], self.factors.values())}

    def _snapshots(self) -> dict[str, Any]:
        return {name: at_site(f.snapshot(), f.site) for name, f in self.families().items()}

    def sampler(self, sites: Sequence[str], count: int, seed: int) -> Sampler:
        snapshots = self._snapshots()
        return self._seeded([partial(draw, snapshots[site]) for site in sites], seed, stacked=True)

    def one_by_one(
        self, sites: Sequence[str], count: int, seed: int
    ) -> Callable[[int], list[Tensor]]:
        families = self.families()
        sampler = self._seeded([families[site].drawer() for site in sites], seed, stacked=False)
        return lambda number: sampler(range(number, number + 1))

    def _seeded(self, drawers: list[Callable[..., Tensor]], seed: int, stacked: bool) -> Sampler:
        """It uses none of Pyro's handlers, and leaves torch's global generators as they are."""
        weights = sum(family.site.start.numel() for family in self.families().values())
        device = next(iter(named_tensors(self).values()), torch.empty(0)).device

        def sample(draws: range) -> list[Tensor]:
            own = spawn_seed(seed, draws.start)
            noise, shape = (
                TorchNoise(generator_for(weights, device, own)),
                [(len(draws),)] * stacked,
            )
            with seeded(spawn_seed(own, 0), device):  # For the samplers that take no `Noise`.
                return [drawer(noise, *shape) for drawer in drawers]

        return sample

    def mean_weights(self, sites: Sequence[str]) -> list[Tensor]:
        families = self.families()
        return [mean_of(families[site].snapshot()) for site in sites]

    def centres(self, transforms: Mapping[str, Transform | None]) -> list[Tensor]:
        return self.mean_weights(list(transforms))

    @property
    def has_spread(self) -> bool:
        return any(f.has_spread() or f.current_drop_rate() for f in self.families().values())

    def latent_parameters(self) -> list[tuple[Tensor, Tensor]]:
        free = (f for f in self.families().values() if f.site.role == "latent")
        pairs = (f.gaussian_parameters() for f in free if f.site.transform is None)
        return [(pair[0], pair[1]) for pair in pairs if pair and pair[1] is not None]

    def saved_form(self) -> tuple[Plain, Tensors]:
        families: Plain = {}
        tensors: Tensors = {}
        for name, family in self.families().items():
            families[name] = {
                "class": class_name(type(family)),
                "arguments": family.saved_arguments(),
                "rows": family.site.rows,
                "role": family.site.role,
            }
            tensors |= prefixed(named_tensors(family), f"{name}/")
        return {"kind": "families", "families": families}, tensors

    def _require_setup(self) -> None:
        if not self.is_set_up:
            raise RuntimeError(
                "this guide has no parameters until it has seen the model's arguments: "
                "call guide.setup(*args) first"
            )

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        self._require_setup()  # An optimiser given an empty list would silently train nothing.
        return super().parameters(recurse)

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *rest: Any) -> None:
        if self.is_set_up:
            self._follow_saved({k.split(".")[0] for k in within(state_dict, f"{prefix}factors.")})
            super()._load_from_state_dict(state_dict, prefix, *rest)
            return
        # Taking the entries out of the (already copied) state keeps torch from calling them
        # unexpected. They are checked and loaded when the parameters are made.
        state = cast(dict[str, Any], state_dict)
        keys = [key for key in state if key.startswith(prefix)]
        self._waiting_state = {key.removeprefix(prefix): state.pop(key).clone() for key in keys}

    def _follow_saved(self, keys: set[str]) -> None:
        """A state may hold a `BNN`'s custom layers as point estimates, which have no families."""
        if keys == set(self.factors) or not hasattr(self.model, "follow_saved"):
            return
        self.model.follow_saved(lambda sites: set(map(_key, sites)) == keys)
        for key in set(self.factors) - set(map(_key, self.model.sites)):
            del self.factors[key]
        for site in self.model.latent_sites(self.init_loc_fn):
            if _key(site.name) not in self.factors:
                self.put(site, self.family_for)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + k: v for k, v in (self._waiting_state or {}).items()})


def _key(site: str) -> str:
    """Module names cannot hold a dot, or be a method's name such as "values"."""
    return "/" + site.replace(".", "/")


def _sample(family: Family) -> Tensor:
    """Pyro sees the parameters, and a plate picks the rows of those that have the site's shape."""
    site, picked = family.site, {}
    for name, parameter in family.named_parameters():
        by_row = site.subsampled and parameter.shape == site.start.shape
        value = local_param(
            f"guide.{site.name}.{name}", parameter, site.event_dims if by_row else None
        )
        if by_row:
            picked[name] = value
    q = torch.func.functional_call(family, picked, ()) if picked else family.forward()
    return pyro.sample(site.name, at_site(q, site))
