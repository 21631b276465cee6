"""What every guide of the row-mixture family shares: setup, plates and state."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Self, cast

import pandas as pd
import pyro
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoGuide
from pyro.poutine.runtime import _inspect
from torch import Tensor, nn
from torch.distributions import Transform

from pyro_mcd._utils.checks import check_fraction
from pyro_mcd._utils.devices import generator_for
from pyro_mcd._utils.global_state import spawn_seed
from pyro_mcd._utils.notices import notify
from pyro_mcd._utils.plain import Plain, Tensors, named_tensors, prefixed, within
from pyro_mcd.family.noise import TorchNoise
from pyro_mcd.guides.factor import NEGLIGIBLE_SCALE, Factor
from pyro_mcd.guides.fitted import FittedGuide, Sampler
from pyro_mcd.guides.named import registered_name
from pyro_mcd.guides.sites import Initialiser, Site, find_sites

DEFAULT_SCALE = 1e-3
# Where the learned scale of a latent variable starts, as in Pyro's `AutoNormal`.
LATENT_SCALE = 0.1


class RowGuide(FittedGuide, AutoGuide):
    """An independent `Factor` for each latent site of a model. Subclasses choose the factors.

    The parameters live on this module, never in Pyro's global store. A model with a
    `latent_sites` method, such as a `BNN`, gets them at once; any other gets them on the first
    call, or from `setup`.
    """

    is_pure = True

    # `AutoGuideList` asks only an `AutoGuide` for its medians. These would use the global store.
    __call__, __getattr__ = nn.Module.__call__, nn.Module.__getattr__
    __setattr__, __delattr__ = nn.Module.__setattr__, nn.Module.__delattr__

    def __init__(
        self,
        model: Callable[..., Any],
        create_plates: Callable[..., Any] | None = None,
        init_loc_fn: Initialiser | None = None,
    ) -> None:
        if not callable(model):
            raise TypeError(f"model must be a Pyro model, which is callable, got {model!r}")
        super().__init__(model, create_plates=create_plates)
        self.init_loc_fn = init_loc_fn
        self.factors = nn.ModuleDict()
        self.is_set_up = False
        self._waiting_state: dict[str, Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        # Pyro's own forgets the model. A list that holds this guide sets `master` again.
        return {**vars(self), "master": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state)

    def make_factors(self, sites: list[Site]) -> list[Factor]:
        raise NotImplementedError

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

    def _setup_if_declared(self) -> None:
        if hasattr(self.model, "latent_sites"):
            self._build(self.model.latent_sites(self.init_loc_fn))

    def _build(self, sites: list[Site]) -> None:
        with torch.inference_mode(False):
            for factor in self.make_factors(sites):
                # Module names cannot hold a dot, or be a method's name such as "values".
                self.factors["/" + factor.site.name.replace(".", "/")] = factor
        self.is_set_up = True
        if self._waiting_state is not None:
            state, self._waiting_state = self._waiting_state, None
            self.load_state_dict(state)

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
        for factor in self._factors():
            site = factor.site
            if not site.plates:
                values[site.name] = pyro.sample(site.name, factor.forward())
                continue
            for plate in site.plates:
                if plate.name not in plates:
                    plates[plate.name] = pyro.plate(
                        plate.name, plate.size, plate.batch_size, dim=plate.dim
                    )
            with ExitStack() as stack:
                for plate in site.plates:
                    stack.enter_context(plates[plate.name])
                values[site.name] = pyro.sample(site.name, factor.forward())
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
        self._require_setup()
        with poutine.block():
            return {factor.site.name: factor.forward() for factor in self._factors()}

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
        self._require_setup()
        return {f.site.name: f.quantiles(levels) for f in self._factors()}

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
        self._require_setup()
        rows = {factor.site.name: factor.describe() for factor in self._factors()}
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
        self._require_setup()
        return {f.site.name: f.snapshot().drop_rate.item() for f in self._factors() if f.drops}

    def sampler(self, sites: Sequence[str], count: int, seed: int) -> Sampler:
        snapshots = {factor.site.name: factor.snapshot() for factor in self._factors()}
        return independent_sampler([snapshots[site] for site in sites], seed)

    def one_by_one(
        self, sites: Sequence[str], count: int, seed: int
    ) -> Callable[[int], list[Tensor]]:
        factors = self.factors_by_site()
        each = [factors[site].drawer() for site in sites]
        like = [factors[site].loc for site in sites]

        def draw(number: int) -> list[Tensor]:
            weights = sum(loc.numel() for loc in like)
            noise = TorchNoise(generator_for(weights, like[0].device, spawn_seed(seed, number)))
            return [drawer(noise) for drawer in each]

        return draw

    def mean_weights(self, sites: Sequence[str]) -> list[Tensor]:
        means = {factor.site.name: factor.snapshot().mean for factor in self._factors()}
        return [means[site] for site in sites]

    def centres(self, transforms: Mapping[str, Transform | None]) -> list[Tensor]:
        factors = self.factors_by_site()
        return [
            factors[site].snapshot().mean if t is None else factors[site].loc.detach().clone()
            for site, t in transforms.items()
        ]

    def factors_by_site(self) -> dict[str, Factor]:
        return {factor.site.name: factor for factor in self._factors()}

    @property
    def is_point(self) -> bool:
        spreads = (f.learn_scale or f.scale > NEGLIGIBLE_SCALE for f in self._factors())
        return not (any(spreads) or any(self.drop_rates().values()))

    def latent_parameters(self) -> list[tuple[Tensor, Tensor]]:
        return [
            (f.loc, f.log_scale)
            for f in self._factors()
            if f.site.role == "latent" and f.site.transform is None and f.learn_scale
        ]

    def saved_form(self) -> tuple[Plain, Tensors]:
        factors: Plain = {}
        tensors: Tensors = {}
        for factor in self._factors():
            factors[factor.site.name] = factor.config()
            tensors |= prefixed(named_tensors(factor), f"{factor.site.name}/")
        return {"kind": "rows", "name": registered_name(self), "factors": factors}, tensors

    def _factors(self) -> Iterator[Factor]:
        return cast(Iterator[Factor], iter(self.factors.values()))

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
            self._take_saved_families(state_dict, prefix)
            super()._load_from_state_dict(state_dict, prefix, *rest)
            return
        # Taking the entries out of the (already copied) state keeps torch from calling them
        # unexpected. They are checked and loaded when the parameters are made.
        state = cast(dict[str, Any], state_dict)
        keys = [key for key in state if key.startswith(prefix)]
        self._waiting_state = {key.removeprefix(prefix): state.pop(key).clone() for key in keys}

    def _take_saved_families(self, state: Mapping[str, Any], prefix: str) -> None:
        """A saved guide stays what it was, though the first release took most sites for weights."""
        for key, factor in zip(list(self.factors), list(self._factors()), strict=True):
            saved = within(state, f"{prefix}factors.{key}.")
            if "loc" in saved and saved.keys() != factor.state_dict().keys():
                self.factors[key] = self.factor_for_state(factor, saved)

    def factor_for_state(self, factor: Factor, saved: Tensors) -> Factor:
        """One that can load `saved`, where `factor` cannot; or else `factor`, which will say so."""
        return factor

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + k: v for k, v in (self._waiting_state or {}).items()})


def independent_sampler(sites: Sequence[Any], seed: int) -> Sampler:
    """It uses neither Pyro's handlers nor torch's global generator."""
    weights, device = sum(q.loc.numel() for q in sites), sites[0].loc.device

    def draw(draws: range) -> list[Tensor]:
        noise = TorchNoise(generator_for(weights, device, spawn_seed(seed, draws.start)))
        return [q.draw(noise, (len(draws),)) for q in sites]

    return draw
