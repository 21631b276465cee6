"""A network, a prior and a likelihood as one Pyro model."""

import copy
import math
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import dropwhile, starmap
from operator import attrgetter
from typing import Any, Literal, Self

import pandas as pd
import pyro
import torch
from pyro import poutine
from torch import Tensor, nn

from pyro_mcd._utils.checks import check_count, check_known, check_positive
from pyro_mcd._utils.devices import generator_for
from pyro_mcd._utils.global_state import seeded, spawn_seed
from pyro_mcd._utils.notices import notify
from pyro_mcd._utils.plain import Tensors, named_tensors, prefixed
from pyro_mcd.family.drawing import with_noise
from pyro_mcd.family.noise import TorchNoise
from pyro_mcd.family.prior import CentredNormal
from pyro_mcd.guides.fitted import FittedGuide, Sampler
from pyro_mcd.guides.params import local_param
from pyro_mcd.guides.roles import SiteRole
from pyro_mcd.guides.sites import POINT_PRIOR, Initialiser, Site, find_sites
from pyro_mcd.guides.uses import Rows
from pyro_mcd.likelihoods.base import Kind, Likelihood, as_likelihood
from pyro_mcd.likelihoods.densities import OneColumn
from pyro_mcd.likelihoods.named import likelihood_name
from pyro_mcd.models.base import Model, Values
from pyro_mcd.models.batch import (
    Batch,
    count_examples,
    floats_as,
    parts,
    standardised,
    take,
    to_device,
)
from pyro_mcd.models.bindings import Bindings
from pyro_mcd.models.layers import (
    copied,
    evaluating,
    fix_padding,
    frozen_normalisers,
    tolerating_one_row,
)
from pyro_mcd.models.layout import IGNORED, Layout, is_observed
from pyro_mcd.models.log_likelihood import LogLikelihood, masked
from pyro_mcd.models.own_prior import OwnPrior, Prior
from pyro_mcd.models.roles import NOT_CHOSEN, Layers, assign_roles, summary_table
from pyro_mcd.models.rows import rows_of
from pyro_mcd.models.runner import runner_for
from pyro_mcd.models.whole_batches import WholeBatches

Lengthscale = float | Mapping[str, float] | Literal["learned"]

SLOW_VMAP_WARNING = "There is a performance drop because we have not yet implemented"
# The most numbers that a block of rows has in one layer: for a table, and for a dense output.
ACTIVATION_BUDGET = {"cpu": 2**20, "cuda": 2**26}
DENSE_BUDGET = {"cpu": 2**23, "cuda": 2**27}


class BNN(Model):
    r"""A network, a prior on its weights and a likelihood, together as one Pyro model.

    .. math::

        w \sim \mathcal{N}(0, I / l^2), \quad y_n \sim p(y \mid \mathrm{net}(x_n; w))

    Here w is the network's weights and biases, and p is the likelihood. `prior` may replace the
    Gaussian. Use this class to train
    with Pyro's own `SVI`. `fit` builds one for you, which is `Posterior.model`.

    The model is called as `model(x, y)`. Its latent sites are named "net." plus the name of a
    parameter, as in "net.0.weight". Its observed site is "y".

    Args:
        net: any module that maps a batch of rows to a batch of outputs. It is copied.
        lengthscale: l. Give one value for all the sites, or a mapping by site name, in which case
            the others get 1, which is the default. "learned" fits one for each site by the ELBO.
        likelihood: one of the names that `fit` takes, or a `Likelihood`.
        prior: in place of `lengthscale`, a distribution for each weight, or a function from a
            `Site` to one.
        temperature: T. The likelihood is raised to the power 1/T.
        data_size: N, the number of training rows. A minibatch of B rows then counts N/B times.
            Without it, every step of training must be given all the rows.
        layers: which layers are random. Give "all", or "last" for the last one that is declared,
            or a list of names, patterns such as `encoder.*.fc`, and types. The other layers get
            point estimates, under the same prior.
        class_axis: the axis on which an image or a sequence of outputs has its classes. By default
            it is found from the shape of the first `y`.
        ignore_index: the label that plays no part in the likelihood. In an image or a sequence of
            real targets, NaN is ignored instead.

    Examples:
        >>> import pyro_mcd as mcd
        >>> import pyro, torch
        >>> pyro.set_rng_seed(0)
        >>> x = torch.randn(100, 2)
        >>> y = 3 * x[:, 0] + 0.5 * torch.randn(100)
        >>> model = mcd.BNN(torch.nn.Linear(2, 1), data_size=100)
        >>> list(model.sites)
        ['net.weight', 'net.bias']
        >>> guide = mcd.AutoDropout(model)
        >>> adam, elbo = pyro.optim.Adam({"lr": 0.03}), pyro.infer.TraceMeanField_ELBO()
        >>> svi = pyro.infer.SVI(model, guide, adam, elbo)
        >>> losses = [svi.step(x, y) for _ in range(300)]
        >>> losses[-1] < losses[0]
        True
    """

    fixed_prior_scales: Tensor
    input_centre: Tensor | None
    input_unit: Tensor | None
    input_compression: Tensor | None

    def __init__(
        self,
        net: nn.Module,
        lengthscale: Lengthscale | None = None,
        likelihood: str | Likelihood = "gaussian",
        *,
        prior: Prior | None = None,
        temperature: float = 1.0,
        data_size: int | None = None,
        layers: Layers = "all",
        class_axis: int | None = None,
        ignore_index: int | None = IGNORED,
    ) -> None:
        super().__init__()
        if not isinstance(net, nn.Module):
            raise TypeError(f"net must be a torch.nn.Module, got {type(net).__name__}")
        self.roles = assign_roles(net, layers)
        self.net = copied(net)
        self.runner = runner_for(self.net)
        self.sites = {f"net.{n}": t.rows for n, t in self.roles.items() if t.rows is not None}
        # What stays in the network are the guide's starting values, which nothing trains.
        initial = [self.get_parameter(site).requires_grad_(False) for site in self.sites]
        self._weights = Bindings(self.net, initial)
        self._prepare_embeddings(initial)
        # `vmap` turns convolutions into grouped ones, which are slower than a loop over draws.
        self.vectorises = all(weight.dim() <= 2 for weight in initial)
        self._frozen = frozen_normalisers(self.net)
        self.reports_dropout = True
        self.class_axis, self.ignore_index = class_axis, ignore_index
        self.layout: Layout | None = None
        # If some of the network's own dropout stays on, the calls that the guide has replaced.
        self.replaced_dropout: tuple[int, ...] | None = None
        self._drops_own, self._whole_batches = False, WholeBatches()
        self._widths: dict[Any, dict[str, int]] = {}

        like = initial[0]
        self.likelihood = copy.deepcopy(as_likelihood(likelihood)).to(like.device)
        self.likelihood.check_priors()
        if like.dtype == torch.float64:
            self.likelihood.double()
        for parameter in self.likelihood.parameters():  # Torch's default may be another precision.
            parameter.data = parameter.data.to(like.dtype)
        points = {name: p for name, p in self.named_parameters() if p.requires_grad}
        self._point_names, self._points = list(points), Bindings(self, points.values())
        self.temperature = check_positive("temperature", temperature)
        self.set_prior(lengthscale, prior)
        size = None if data_size is None else like.new_tensor(check_count("data_size", data_size))
        self.register_buffer("data_size", size)
        self.register_buffer("input_centre", None)
        self.register_buffer("input_unit", None)
        self.register_buffer("input_compression", None)
        self.train()

    def _prepare_embeddings(self, initial: Sequence[Tensor]) -> None:
        for layer in self.net.modules():
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
                layer.sparse = False  # Adam here takes one dense gradient.
            pads = isinstance(layer, nn.Embedding) and layer.padding_idx is not None
            if pads and any(layer.weight is weight for weight in initial):
                fix_padding(layer)  # type: ignore[arg-type]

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

    def site_axes(self, weights: bool) -> dict[str, list[str]]:
        pairs = zip(self.sites, self.initial_weights(), strict=True)
        return {s: [f"{s}_dim_{axis}" for axis in range(w.dim())] for s, w in pairs if weights}

    @property
    def device(self) -> torch.device:
        return self.initial_weights()[0].device

    @property
    def is_built_in(self) -> bool:
        return self.runner.is_built_in

    @property
    def is_all_ours(self) -> bool:
        return (
            self.is_built_in and self.own_prior is None and bool(likelihood_name(self.likelihood))
        )

    @property
    def is_dense(self) -> bool:
        return self.layout is not None

    @property
    def kind(self) -> Kind:
        return self.likelihood.kind

    @property
    def noise(self) -> Likelihood | None:
        return self.likelihood if self.likelihood.learns_noise else None

    def warming_up(self, share: Tensor) -> AbstractContextManager[None]:
        return self.likelihood.warming_up(share)

    def stop_warming_up(self, share: Tensor | None) -> None:
        self.likelihood.warmup_reached = share

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for layer in self._frozen:
            layer.eval()
        return self

    def set_prior(self, lengthscale: Lengthscale | None, prior: Prior | None = None) -> None:
        if lengthscale is not None and prior is not None:
            raise ValueError("give prior or lengthscale, not both: each says what the prior is")
        like, lengthscale = self.initial_weights()[0], 1.0 if lengthscale is None else lengthscale
        self.own_prior = None
        if prior is not None:
            weights = dict(zip(self.sites, self.initial_weights(), strict=True))
            self.own_prior = OwnPrior(
                prior, starmap(self._site, (weights | self._unchosen_weights()).items())
            )
        self._buffers.pop("fixed_prior_scales", None)
        self._parameters.pop("log_prior_scales", None)
        self.learns_prior = isinstance(lengthscale, str) and lengthscale == "learned"
        if self.learns_prior:
            self.log_prior_scales = nn.Parameter(like.new_zeros(len(self.sites)))
        else:
            self.register_buffer("fixed_prior_scales", like.new_tensor(self._scales(lengthscale)))

    def _scales(self, lengthscale: Any) -> list[float]:
        if not isinstance(lengthscale, Mapping):
            lengthscale = dict.fromkeys(self.sites, lengthscale)
        check_known("lengthscale", lengthscale, self.sites)
        return [1 / check_positive("lengthscale", lengthscale.get(s, 1.0)) for s in self.sites]

    def prior_scales(self) -> Tensor:
        """1 / l for each site."""
        if self.learns_prior:
            return local_param("prior.log_scales", self.log_prior_scales).exp()
        return self.fixed_prior_scales

    def priors(self) -> dict[str, Any]:
        if self.own_prior is not None:
            return {site: self.own_prior.by_site[site] for site in self.sites}
        parts = zip(self.sites, self.prior_scales().unbind(), self.initial_weights(), strict=True)
        return {site: CentredNormal(scale, weight.shape) for site, scale, weight in parts}

    def prior_units(self, means: Values) -> list[Tensor]:
        """For each weight, one over the root of the log prior's curvature at these values."""
        pairs = zip(self.sites, means, strict=True)
        if self.own_prior is not None:
            return [self.own_prior.precision(site, mean).rsqrt() for site, mean in pairs]
        with poutine.block():
            scales = self.prior_scales().detach()
        return [scale.expand_as(mean) for scale, mean in zip(scales, means, strict=True)]

    def log_prior(self, values: Values) -> Tensor:
        with poutine.block():
            pairs = zip(self.priors().values(), values, strict=True)
        return torch.stack([prior.log_prob(value) for prior, value in pairs]).sum()

    def prior_sampler(self, seed: int) -> Sampler:
        with poutine.block(), torch.no_grad():
            priors, count, device = [*self.priors().values()], self.weight_count, self.device

        def draw(draws: range) -> list[Tensor]:
            own = spawn_seed(seed, draws.start)
            noise = TorchNoise(generator_for(count, device, own))
            with seeded(own, device):
                return [with_noise(noise, prior.sample, (len(draws),)) for prior in priors]

        return draw

    def initial_weights(self) -> list[Tensor]:
        """The network's own value of each site, from which a guide starts."""
        return self._weights.values()

    @property
    def weight_count(self) -> int:
        return sum(weight.numel() for weight in self.initial_weights())

    def latent_sites(self, initialiser: Initialiser | None = None) -> list[Site]:
        starts = self.initial_weights()
        if initialiser is not None:
            found = find_sites(self._sample_weights, (), {}, initialiser)
            starts = [site.start.to(like) for site, like in zip(found, starts, strict=True)]
        sites = [self._site(*each) for each in zip(self.sites, starts, strict=True)]
        return sites if self.own_prior is None else [*map(self.own_prior.described, sites)]

    def _site(self, name: str, start: Tensor) -> Site:
        path, _, attribute = name.rpartition(".")
        rows = self.sites.get(name) or (rows_of(self.get_submodule(path), attribute) or [Rows()])[0]
        role: SiteRole = "weight" if rows.dims else "bias"
        return Site(name, start, start.dim(), rows, role=role, has_gaussian_prior=True)

    def _sample_weights(self) -> list[Tensor]:
        return [pyro.sample(site, prior) for site, prior in self.priors().items()]

    def state(self) -> list[Tensor]:
        unused = set(map(id, self.initial_weights()))
        return [t for t in (*self.parameters(), *self.buffers()) if id(t) not in unused]

    def forward(self, x: Batch, y: Tensor | None = None) -> Tensor:
        """Sample the weights, run the network, and observe or sample the targets.

        Args:
            x: a batch of inputs, as a tensor, or as a tuple or dict of the network's arguments.
            y: the targets, or None to sample them. The site "y" has the shape (rows, columns), or
                (rows,) for classes, or that of the images or sequences.

        Returns:
            The network's output, of shape (rows, outputs) for a table of targets. Means and log
            rates are in the targets' units.
        """
        weights = self._sample_weights()
        # `Predictive` masks the model. It wants fresh draws, not the targets echoed back.
        predicting = poutine.get_mask() is False
        y, rows = None if predicting else y, count_examples(x)
        self.report_if_partial(y)
        mode = evaluating(self) if predicting else nullcontext()
        lone = tolerating_one_row(self.net) if rows == 1 else nullcontext()
        with self._points.bound_to(self._point_values()), mode, lone, self.drawing():
            if y is not None:
                self._score_points()
            output = self.network_outputs(weights, x)
            self._find_layout(output, weights, y)
            outputs = self._by_element(output)
            observation = self.observation(outputs)
        labelled, events = self.kind in ("class", "binary"), int(self.kind != "class")
        if self.layout is not None:
            observation, events = (
                OneColumn(observation) if events else observation,
                self.layout.axes,
            )
        if y is not None:
            y = self._shaped(y, observation, events)
            y = y if self.kind == "class" or y.is_floating_point() else y.to(output.dtype)
            if labelled and self.ignore_index is not None:
                observation, y = masked(observation, y, ~y.isnan() & (y != self.ignore_index))
            elif self.masks_missing or self.is_dense:
                observation, y = masked(observation, y, is_observed(y))
        if y is not None and self.data_size is None and torch.is_grad_enabled():
            self._whole_batches.check(x, y)
        with pyro.plate("data", dim=-1), poutine.scale(scale=self.row_weight(rows)):
            pyro.sample("y", observation.to_event(events), obs=y)
        outputs = self.likelihood.in_users_units(outputs)
        return outputs if self.layout is None else self.layout.as_output(outputs)

    def _unchosen_weights(self) -> Tensors:
        names = [name for name, role in self.roles.items() if role.why == NOT_CHOSEN]
        return {f"net.{name}": attrgetter(name)(self.net) for name in names}

    def _score_points(self) -> None:
        """Weights that `layers` leaves as points keep the prior, or the widest of the Gaussians."""
        terms, weights = self.likelihood.log_priors(), self._unchosen_weights()
        if self.own_prior is not None:
            terms += [self.own_prior.by_site[name].log_prob(w) for name, w in weights.items()]
        elif squares := [weight.square().sum() for weight in weights.values()]:
            scale = 1.0 if self.learns_prior else self.fixed_prior_scales.amax()
            terms.append(-0.5 * sum(squares[1:], squares[0]) / scale**2)
        if terms:
            pyro.factor(POINT_PRIOR, sum(terms[1:], terms[0]))

    def outputs(self, values: Values, x: Batch) -> Tensor:
        return self._by_element(self.network_outputs(values, x))

    def outputs_of_one(self, values: Values, x: Batch) -> Tensor:
        return self._by_element(self.run(values, x))

    def activations(self, x: Batch, sites: Collection[str]) -> tuple[int, int]:
        widths = self.runner.widths(x)
        after = [*dropwhile(lambda name: f"net.{name}" not in sites, widths)] or widths
        drawn = sum(widths[name] for name in after)
        return sum(widths.values()) - drawn, drawn

    def _by_element(self, output: Tensor) -> Tensor:
        """To the likelihood, each element of a dense target is a row of one column."""
        return output if self.layout is None else self.layout.by_element(output)

    def observation(self, outputs: Tensor) -> Any:
        return self.likelihood(outputs)

    def log_likelihood(self, draws: Iterable[Values], x: Batch, y: Tensor) -> LogLikelihood:
        return LogLikelihood(y)

    def function_of(self, outputs: Tensor) -> Tensor:
        return self.likelihood.function_of(outputs)

    def observation_state(self) -> Tensors:
        return prefixed(named_tensors(self.likelihood), "likelihood.")

    def block_rows(self, x: Batch, draws: int, columns: int) -> int:
        if self.layout is None:
            # The budget allows for two outputs per column, and a mixture density has more.
            return super().block_rows(x, draws, max(columns, self.likelihood.width(columns) // 2))
        *widths, last = [1, *self.widths(x).values()]
        return max(1, DENSE_BUDGET.get(self.device.type, 1) // max(draws * last, *widths))

    def rows_at_once(self, values: Values, x: Batch) -> int:
        if self.is_dense:
            return count_examples(x)  # Its block was cut to its activations.
        widths = self.widths(x)
        # The layers before the first random one run once for all the draws.
        after = dropwhile(lambda name: f"net.{name}" not in self.sites, widths)
        drawn = max((widths[name] for name in after), default=1) if self.vectorises else 0
        # Each call of a user's network costs more, so its blocks are larger.
        budget = ACTIVATION_BUDGET.get(self.device.type, 2**20) * (1 if self.is_built_in else 4)
        return max(1, budget // max(1, *widths.values(), self.runner.draws_at_once(values) * drawn))

    def widths(self, x: Batch) -> dict[str, int]:
        """How many numbers each matrix gives for one row like those of `x`, in the order of use."""
        if (key := tuple(part.shape[1:] for part in parts(x))) not in self._widths:
            rows = self.network_input(to_device(take(x, slice(2)), self.device))
            self._widths[key] = self.runner.widths(rows)
        return self._widths[key]

    def _find_layout(self, output: Tensor, weights: Sequence[Any], y: Tensor | None) -> None:
        if self.layout is not None or self.is_built_in:
            return
        shape = output.shape[len(self._leading(weights)[1]) :]
        if len(shape) > 2:
            width = None if self.likelihood.kind == "class" else self.likelihood.width(1)
            self.layout = Layout.of(shape, None if y is None else y.shape, width, self.class_axis)

    def as_argument(self, x: Batch) -> Batch:
        # Inputs that are still to be standardised need all their digits until then.
        return self.network_input(x) if self.input_centre is None else x

    def network_input(self, x: Batch) -> Batch:
        """`x` as the network sees it: standardised if `fit` did so, and in its precision."""
        if self.input_centre is not None and self.input_unit is not None:
            x = standardised(x, self.input_centre, self.input_unit, self.input_compression)  # type: ignore[arg-type]
        return floats_as(x, self.initial_weights()[0].dtype)

    def network_outputs(self, weights: Sequence[Any], x: Batch) -> Tensor:
        """Of shape (..., rows, *the network's own), for weights with leading axes (...)."""
        initial, x = self.initial_weights(), self.network_input(x)
        shapes, leading = self._leading(weights)
        if not leading:
            return self.run(weights, x)
        stacked = [
            w.reshape(shape + s.shape).expand(leading + s.shape).reshape(-1, *s.shape)
            for w, shape, s in zip(weights, shapes, initial, strict=True)
        ]
        return self._run_each(stacked, x, math.prod(leading)).unflatten(0, leading)

    def _leading(self, weights: Sequence[Any]) -> tuple[list[torch.Size], torch.Size]:
        """The leading axes of each weight, and of them all."""
        pairs = zip(weights, self.initial_weights(), strict=True)
        shapes = [w.shape[: len(w.shape) - s.dim()] for w, s in pairs]
        if not any(shapes):
            return shapes, torch.Size()
        # Vectorised particles leave an axis of one for the data plate; `Predictive` does not.
        shapes = [shape[:-1] if shape[-1:] == (1,) and shape[1:] else shape for shape in shapes]
        return shapes, torch.broadcast_shapes(*shapes)

    def _point_values(self) -> list[Tensor]:
        pairs = zip(self._point_names, self._points.values(), strict=True)
        return [local_param(name, value) for name, value in pairs]

    def _run_each(self, stacked: list[Tensor], x: Any, count: int) -> Tensor:
        if (outputs := self.runner.run_each(stacked, x)) is not None:
            return outputs
        if count == 1:
            return self.run([weight[0] for weight in stacked], x).unsqueeze(0)
        if self.vectorises and not torch.compiler.is_exporting():
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", SLOW_VMAP_WARNING)
                    return torch.vmap(self.run, in_dims=(0, None))(stacked, x)
            except RuntimeError:
                pass  # Some networks cannot be vectorised. A real fault raises again in the loop.
        return torch.stack([self.run([w[i] for w in stacked], x) for i in range(count)])

    @contextmanager
    def drawing(self) -> Iterator[None]:
        """Within this, any dropout that the network has kept is on."""
        before, self._drops_own = self._drops_own, True
        try:
            yield
        finally:
            self._drops_own = before

    @contextmanager
    def predicting(self) -> Iterator[None]:
        with evaluating(self), self.drawing():
            yield

    def run(self, weights: Sequence[Any], x: Batch) -> Tensor:
        """The network alone, with one set of weights."""
        with self._weights.bound_to(weights):
            output, skipped_dropout = self.runner.run(
                x, self.replaced_dropout if self._drops_own else None
            )
        if skipped_dropout and self.reports_dropout:
            self.reports_dropout = False
            notify("The network's own dropout is skipped: the guide's drop_rate replaces it.")
        return output.float() if output.dtype == torch.bfloat16 else output

    @staticmethod
    def _shaped(y: Tensor, observation: Any, events: int) -> Tensor:
        """Match (n,) with (n, 1), which would otherwise broadcast to (n, n)."""
        expected = observation.batch_shape[-1 - events :]
        if y.shape == expected:
            return y
        if y.shape[:1] != expected[:1] or y.squeeze().shape != tuple(n for n in expected if n != 1):
            raise ValueError(
                f"y has shape {tuple(y.shape)}, but the network and likelihood give "
                f"{tuple(expected)}"
            )
        return y.reshape(expected)


def as_network(model: Model, use: str) -> BNN:
    """`model`, for a `use` that needs the network inside it."""
    if not isinstance(model, BNN):
        raise ValueError(f"{use} is for a network given as net= or built by fit, not for model=")
    return model
