"""A network whose weights have a prior, and that runs with any draw of them."""

import copy
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import starmap
from operator import attrgetter
from typing import Any, Literal, Self

import pandas as pd
import pyro
import torch
from pyro.distributions.util import broadcast_shape
from torch import Tensor, nn

from pyro_mcd._utils.checks import check_known, check_positive
from pyro_mcd._utils.devices import generator_for
from pyro_mcd._utils.global_state import seeded, spawn_seed
from pyro_mcd._utils.notices import notify
from pyro_mcd._utils.plain import Tensors
from pyro_mcd.family.drawing import with_noise
from pyro_mcd.family.noise import TorchNoise
from pyro_mcd.family.prior import CentredNormal
from pyro_mcd.guides.fitted import FittedGuide, Sampler
from pyro_mcd.guides.roles import SiteRole
from pyro_mcd.guides.sites import Initialiser, Site, find_sites
from pyro_mcd.guides.uses import Rows
from pyro_mcd.models.batch import Batch
from pyro_mcd.models.bindings import Bindings
from pyro_mcd.models.frozen import Frozen, aliases, sharing
from pyro_mcd.models.layers import frozen_normalisers, prepare_embeddings
from pyro_mcd.models.once import Once
from pyro_mcd.models.own_prior import OwnPrior, Prior
from pyro_mcd.models.roles import (
    NOT_CHOSEN,
    Layers,
    assign_roles,
    frozen_in,
    sites_of,
    summary_table,
)
from pyro_mcd.models.rows import rows_of
from pyro_mcd.models.runner import runner_for

Lengthscale = float | Mapping[str, float] | Literal["learned"]

SLOW_VMAP_WARNING = "There is a performance drop because we have not yet implemented"


class RandomNetwork(nn.Module):
    """A copy of `net`, whose `sites` are named "net." plus the names of its random parameters.

    Its own dropout is skipped, unless `replaced_dropout` lists the only calls that are to be.
    It shares the memory of its `frozen` parameters with `net`, and with its own copies.
    """

    fixed_prior_scales: Tensor

    def __init__(
        self,
        net: nn.Module,
        lengthscale: Lengthscale | None = None,
        prior: Prior | None = None,
        layers: Layers = "all",
        replaced_dropout: tuple[int, ...] | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(net, nn.Module):
            raise TypeError(f"net must be a torch.nn.Module, got {type(net).__name__}")
        if lengthscale is not None and prior is not None:
            raise ValueError("give prior or lengthscale, not both: each says what the prior is")
        self.roles = assign_roles(net, layers)
        self.net = sharing(net, frozen_in(self.roles))
        self.frozen = Frozen(self.net)
        self.runner = runner_for(self.net)
        initial = self._make_sites()
        self._frozen = frozen_normalisers(self.net)
        self.replaced_dropout = replaced_dropout
        self._drops_own = self._has_reported_dropout = False

        weights = dict(zip(self.sites, initial, strict=True)) | self._unchosen_weights()
        sites = starmap(self._site, weights.items())
        self.own_prior = None if prior is None else OwnPrior(prior, sites)
        self.learns_prior = isinstance(lengthscale, str) and lengthscale == "learned"
        if self.learns_prior:
            self.log_prior_scales = nn.Parameter(initial[0].new_zeros(len(self.sites)))
        else:
            scales = self._scales(1.0 if lengthscale is None else lengthscale)
            self.register_buffer("fixed_prior_scales", initial[0].new_tensor(scales))
        self.train()

    def _make_sites(self) -> list[Tensor]:
        self.sites = sites_of(self.roles)
        # What stays in the network are the guide's starting values, which nothing trains.
        initial: list[Tensor] = [self.get_parameter(s).requires_grad_(False) for s in self.sites]
        self.weights = Bindings(self.net, initial)
        prepare_embeddings(self.net, initial)
        # `vmap` turns convolutions into grouped ones, which are slower than a loop over draws.
        self.vectorises = all(weight.dim() <= 2 for weight in initial)
        return initial

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo |= aliases(p for p in self.frozen.shared().values() if id(p) not in memo)
        own = memo[id(self)] = object.__new__(type(self))
        own.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return own

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        """Other values must not reach the user's own network."""
        for name, parameter in self.frozen.shared().items():
            if not state_dict.get(f"{prefix}net.{name}", parameter).to(parameter).equal(parameter):
                self.frozen.unshare([name])
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _scales(self, lengthscale: Any) -> list[float]:
        if not isinstance(lengthscale, Mapping):
            lengthscale = dict.fromkeys(self.sites, lengthscale)
        check_known("lengthscale", lengthscale, self.sites)
        return [1 / check_positive("lengthscale", lengthscale.get(s, 1.0)) for s in self.sites]

    def summary(self) -> pd.DataFrame:
        """Show how each of the network's parameters is treated.

        Returns:
            A DataFrame with a row for each parameter. It gives its `layer`, its `shape`, its
            `treatment`, how many `rows` it has, and `why`.
        """
        return summary_table(self.net, self.roles)

    def summary_under(self, guide: FittedGuide, per_example: Sequence[str] | None) -> pd.DataFrame:
        table, rates = self.summary(), guide.drop_rates()
        table.insert(4, "drop_rate", [rates.get(f"net.{name}", 0.0) for name in table.index])
        if per_example is not None:
            noise = dict.fromkeys(self.sites, "shared") | dict.fromkeys(per_example, "per example")
            table.insert(5, "noise", [noise.get(f"net.{name}", "") for name in table.index])
        return table

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for layer in self._frozen:
            layer.eval()
        return self

    def initial_weights(self) -> list[Tensor]:
        """The network's own value of each site, from which a guide starts."""
        return self.weights.values()

    @property
    def weight_count(self) -> int:
        return sum(weight.numel() for weight in self.initial_weights())

    @property
    def device(self) -> torch.device:
        return self.initial_weights()[0].device

    @property
    def dtype(self) -> torch.dtype:
        return self.initial_weights()[0].dtype

    def latent_sites(self, initialiser: Initialiser | None = None) -> list[Site]:
        starts = self.initial_weights()
        if initialiser is not None:
            found = find_sites(self.sample_weights, (), {}, initialiser)
            starts = [site.start.to(like) for site, like in zip(found, starts, strict=True)]
        sites = [self._site(*each) for each in zip(self.sites, starts, strict=True)]
        return sites if self.own_prior is None else [*map(self.own_prior.described, sites)]

    def _site(self, name: str, start: Tensor) -> Site:
        path, _, attribute = name.rpartition(".")
        rows = self.sites.get(name) or (rows_of(self.get_submodule(path), attribute) or [Rows()])[0]
        role: SiteRole = "weight" if rows.dims else "bias"
        return Site(name, start, start.dim(), rows, role=role, has_gaussian_prior=True)

    def prior_scales(self) -> Tensor:
        """1 / l for each site."""
        return self.log_prior_scales.exp() if self.learns_prior else self.fixed_prior_scales

    def priors(self) -> dict[str, Any]:
        if self.own_prior is not None:
            return {site: self.own_prior.by_site[site] for site in self.sites}
        parts = zip(self.sites, self.prior_scales().unbind(), self.initial_weights(), strict=True)
        return {site: CentredNormal(scale, weight.shape) for site, scale, weight in parts}

    def sample_weights(self) -> list[Tensor]:
        return [pyro.sample(site, prior) for site, prior in self.priors().items()]

    def prior_units(self, means: Sequence[Tensor]) -> list[Tensor]:
        """For each weight, one over the root of the log prior's curvature at these values."""
        if self.own_prior is not None:
            pairs = zip(self.sites, means, strict=True)
            return [self.own_prior.precision(site, mean).rsqrt() for site, mean in pairs]
        scales = self.prior_scales().detach()
        return [scale.expand_as(mean) for scale, mean in zip(scales, means, strict=True)]

    def log_prior(self, values: Sequence[Tensor]) -> Tensor:
        pairs = zip(self.priors().values(), values, strict=True)
        return torch.stack([prior.log_prob(value) for prior, value in pairs]).sum()

    def prior_sampler(self, seed: int) -> Sampler:
        with torch.no_grad():
            priors, count, device = [*self.priors().values()], self.weight_count, self.device

        def draw(draws: range) -> list[Tensor]:
            own = spawn_seed(seed, draws.start)
            noise = TorchNoise(generator_for(count, device, own))
            with seeded(own, device):
                return [with_noise(noise, prior.sample, (len(draws),)) for prior in priors]

        return draw

    def _unchosen_weights(self) -> Tensors:
        names = [name for name, role in self.roles.items() if role.why == NOT_CHOSEN]
        return {f"net.{name}": attrgetter(name)(self.net) for name in names}

    def log_priors_of_points(self) -> list[Tensor]:
        """Weights that `layers` leaves as points keep the prior, or the widest of the Gaussians."""
        weights = self._unchosen_weights()
        if self.own_prior is not None:
            return [self.own_prior.by_site[name].log_prob(w) for name, w in weights.items()]
        if not (squares := [weight.square().sum() for weight in weights.values()]):
            return []
        scale = 1.0 if self.learns_prior else self.fixed_prior_scales.amax()
        return [-0.5 * sum(squares[1:], squares[0]) / scale**2]

    @contextmanager
    def drawing(self) -> Iterator[None]:
        """Within this, any dropout that the network has kept is on."""
        before, self._drops_own = self._drops_own, True
        try:
            yield
        finally:
            self._drops_own = before

    @contextmanager
    def using(self, weights: Sequence[Any]) -> Iterator[None]:
        """Within this, `net` runs with one set of weights."""
        replaced = self.replaced_dropout if self._drops_own else None
        with self.weights.bound_to(weights), self.runner.running(replaced) as dropout:
            yield
        if dropout and dropout.found and self.training and not self._has_reported_dropout:
            self._has_reported_dropout = True
            notify("The network's own dropout is skipped: the guide's drop_rate replaces it.")

    def run(self, weights: Sequence[Any], x: Batch) -> Tensor:
        """The network's one output, with one set of weights."""
        with self.using(weights):
            output = self.runner.output(x)
        return output.float() if output.dtype == torch.bfloat16 else output

    def run_stacked(self, weights: Sequence[Any], x: Batch) -> Tensor:
        """Of shape (..., rows, *the network's own), for weights with leading axes (...)."""
        shapes, leading = self.leading_axes(weights)
        if not leading:
            return self.run(weights, x)
        stacked = [
            w.reshape(shape + s.shape).expand(leading + s.shape).reshape(-1, *s.shape)
            for w, shape, s in zip(weights, shapes, self.initial_weights(), strict=True)
        ]
        if (outputs := self.runner.run_each(stacked, x)) is None:
            outputs = self._for_each(partial(self.run, x=x), stacked)
        return outputs.unflatten(0, leading)

    def run_at(self, x: Batch, varying: Collection[str]) -> Callable[[Sequence[Tensor]], Tensor]:
        """`run_stacked` for groups of draws, of which only the first runs what they all share.

        The sites that are not `varying` keep the value of the first draw.
        """
        fixed: Tensors = {}

        @Once
        def run(drawn: Sequence[Tensor]) -> Tensor:
            own = iter(drawn)
            return self.run([fixed[s] if s in fixed else next(own) for s in self.sites], x)

        def of_group(stacked: Sequence[Tensor]) -> Tensor:
            named = dict(zip(self.sites, stacked, strict=True))
            drawn = [value for site, value in named.items() if site in varying]
            if run.has_run:
                return self._for_each(run, drawn)
            fixed.update({site: value[0] for site, value in named.items() if site not in varying})
            first, rest = run([w[0] for w in drawn])[None], [w[1:] for w in drawn]
            return torch.cat([first, self._for_each(run, rest)]) if len(rest[0]) else first

        return of_group

    def leading_axes(self, weights: Sequence[Any]) -> tuple[list[torch.Size], torch.Size]:
        """Those of each weight, and of them all."""
        pairs = zip(weights, self.initial_weights(), strict=True)
        shapes = [w.shape[: len(w.shape) - s.dim()] for w, s in pairs]
        if not any(shapes):
            return shapes, torch.Size()
        # Vectorised particles leave an axis of one for the data plate; `Predictive` does not.
        shapes = [shape[:-1] if shape[-1:] == (1,) and shape[1:] else shape for shape in shapes]
        return shapes, torch.Size(broadcast_shape(*shapes))

    def _for_each(self, run: Callable[[list[Tensor]], Tensor], stacked: list[Tensor]) -> Tensor:
        if len(stacked[0]) > 1 and self.vectorises and not torch.compiler.is_exporting():
            # Some networks cannot be vectorised. A real fault raises again in the loop.
            with warnings.catch_warnings(), suppress(RuntimeError):
                warnings.filterwarnings("ignore", SLOW_VMAP_WARNING)
                return torch.vmap(run)(stacked)
        return torch.stack([run([w[i] for w in stacked]) for i in range(len(stacked[0]))])
