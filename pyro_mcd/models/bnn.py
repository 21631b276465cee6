"""A network, a prior and a likelihood as one Pyro model."""

import copy
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import takewhile
from typing import Any, Self

import pyro
import torch
from pyro import poutine
from torch import Tensor, nn

from pyro_mcd._utils.checks import check_positive
from pyro_mcd._utils.plain import Tensors, named_tensors, prefixed
from pyro_mcd.guides.auto import AutoFamily
from pyro_mcd.guides.fitted import FittedGuide
from pyro_mcd.guides.params import local_param
from pyro_mcd.guides.sites import POINT_PRIOR
from pyro_mcd.likelihoods.base import Kind, Likelihood, as_likelihood
from pyro_mcd.likelihoods.densities import OneColumn
from pyro_mcd.likelihoods.named import likelihood_name
from pyro_mcd.models.base import Found, Model, Values
from pyro_mcd.models.batch import (
    Batch,
    count_examples,
    floats_as,
    parts,
    take,
    to_device,
)
from pyro_mcd.models.bindings import Bindings
from pyro_mcd.models.frozen import sharing
from pyro_mcd.models.layers import evaluating, tolerating_one_row
from pyro_mcd.models.layout import IGNORED, Layout, is_observed
from pyro_mcd.models.log_likelihood import LogLikelihood, masked
from pyro_mcd.models.network import Lengthscale, RandomNetwork
from pyro_mcd.models.own_prior import Prior
from pyro_mcd.models.roles import Layers, assign_roles, frozen_in, sites_of
from pyro_mcd.models.units import Scaling, Units
from pyro_mcd.models.whole_batches import WholeBatches

# The most numbers that a block of rows has in one layer: for a table, and for a dense output.
ACTIVATION_BUDGET = {"cpu": 2**20, "cuda": 2**26}
DENSE_BUDGET = {"cpu": 2**23, "cuda": 2**27}
SHARED_BUDGET = 2**24


class BNN(RandomNetwork, Model):
    r"""A network, a prior on its weights and a likelihood, together as one Pyro model.

    .. math::

        w \sim \mathcal{N}(0, I / l^2), \quad y_n \sim p(y \mid \mathrm{net}(x_n; w))

    Here w is the network's weights and biases, and p is the likelihood. `prior` may replace the
    Gaussian. Use this class to train with Pyro's own `SVI`. `fit` builds one for you, which is
    `Posterior.model`.

    The model is called as `model(x, y)`. Its latent sites are named "net." plus the name of a
    parameter, as in "net.0.weight". Its observed site is "y".

    Args:
        net: any module that maps a batch of rows to a batch of outputs. It is copied, but
            for its frozen parameters, which are shared.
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
        found: what `fit` has found out about the rows. Leave it out.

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
        data_size: float | None = None,
        layers: Layers = "all",
        class_axis: int | None = None,
        ignore_index: int | None = IGNORED,
        found: Found = Found(),  # noqa: B008  (it is immutable)
    ) -> None:
        super().__init__(net, lengthscale, prior, layers, found.replaced_dropout)
        self.class_axis, self.ignore_index, self.layout = class_axis, ignore_index, found.layout
        self._layers, self._whole_batches = layers, WholeBatches()
        self._widths: dict[Any, dict[str, int]] = {}
        like = self.initial_weights()[0]
        self.likelihood = copy.deepcopy(as_likelihood(likelihood)).to(like.device)
        self.likelihood.check_priors()
        if like.dtype == torch.float64:
            self.likelihood.double()
        for parameter in self.likelihood.parameters():  # Torch's default may be another precision.
            parameter.data = parameter.data.to(like.dtype)
        self._find_points()
        self.temperature = check_positive("temperature", temperature)
        self.masks_missing = found.has_gaps
        if data_size is not None:
            self.take_rows(check_positive("data_size", data_size), found)
        self._hold(None)

    def _find_points(self) -> None:
        points = {name: p for name, p in self.named_parameters() if p.requires_grad}
        self._point_names, self._points = list(points), Bindings(self, points.values())

    def follow_saved(self, are_saved: Callable[[Collection[str]], bool]) -> None:
        """Give point estimates to layers whose type has no rule, if a state was saved that way.

        A `state_dict` has no version to migrate from, so its sites have to tell.
        """
        if are_saved(self.sites):
            return
        net = sharing(self.net, frozen_in(self.roles))
        try:
            roles = assign_roles(net, self._layers, by_type=True)
        except ValueError:  # Nothing would be random.
            return
        if not are_saved(sites_of(roles)):
            return
        places = {site: place for place, site in enumerate(self.sites)}
        for weight in self.initial_weights():
            weight.requires_grad_()
        self.roles = roles
        self._make_sites()
        self._find_points()
        if len(self.sites) != len(places):  # Otherwise the saved scales may already be in place.
            scales = self.log_prior_scales if self.learns_prior else self.fixed_prior_scales
            scales.data = scales.data[[places.get(site, 0) for site in self.sites]]

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        kind = "log" if self.learns_prior else "fixed"
        if (scales := state_dict.get(f"{prefix}{kind}_prior_scales")) is not None:
            self.follow_saved(lambda sites: len(sites) == len(scales))
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def take_rows(self, size: float, found: Found) -> None:
        super().take_rows(size, found)
        self.layout = found.layout

    def resume(self) -> None:
        self.ignore_index = None
        self.stop_warming_up(None)

    @property
    def input_scaling(self) -> Scaling | None:
        if self.input_centre is None or self.input_unit is None:
            return None
        return Scaling(self.input_centre, self.input_unit, self.input_compression)

    def _hold(self, scaling: Scaling | None) -> None:
        for part in ("centre", "unit", "compression"):
            self.register_buffer(f"input_{part}", getattr(scaling, part, None))

    def restore_units(self, units: Units) -> None:
        """Take and give the user's units from now on, having been trained in these."""
        targets = units.y_scaling.copied_to(self.device)
        self._hold(units.x_scaling and units.x_scaling.copied_to(self.device))
        self.likelihood.restore_units(targets.centre, targets.unit)

    def release_units(self) -> Units:
        """Undo `restore_units`, and return its argument."""
        inputs, pair = self.input_scaling, self.likelihood.release_units()
        self._hold(None)
        targets = Scaling(*pair).copied_to("cpu") if pair else Scaling.unchanged()
        return Units(inputs and inputs.copied_to("cpu"), targets)

    def site_axes(self, weights: bool) -> dict[str, list[str]]:
        pairs = zip(self.sites, self.initial_weights(), strict=True)
        return {s: [f"{s}_dim_{axis}" for axis in range(w.dim())] for s, w in pairs if weights}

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

    def state(self) -> list[Tensor]:
        fixed = set(map(id, [*self.initial_weights(), *self.frozen.parameters.values()]))
        tensors = (*self.parameters(), *self.buffers())
        return [t for t in tensors if t.requires_grad or id(t) not in fixed]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        self.frozen.check()  # The copy may be moved, after which nothing could tell.
        return super().__deepcopy__(memo)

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
        # `Predictive` masks the model. It wants fresh draws, not the targets echoed back.
        predicting = poutine.get_mask() is False
        y, rows = None if predicting else y, count_examples(x)
        self.report_if_partial(y)
        if y is None:
            self.frozen.check()
        mode = evaluating(self) if predicting else nullcontext()
        lone = tolerating_one_row(self.net) if rows == 1 else nullcontext()
        with self._points.bound_to(self._point_values()), mode, lone, self.drawing():
            weights = self.sample_weights()
            if y is not None and (terms := self._log_priors_of_all_points()):
                pyro.factor(POINT_PRIOR, sum(terms[1:], terms[0]))
            output = self.run_stacked(weights, self.network_input(x))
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

    def _log_priors_of_all_points(self) -> list[Tensor]:
        return self.likelihood.log_priors() + self.log_priors_of_points()

    def outputs(self, values: Values, x: Batch) -> Tensor:
        self.frozen.check()
        return self._by_element(self.run_stacked(values, self.network_input(x)))

    def outputs_at(
        self, x: Batch, guide: FittedGuide | None = None, covered: Collection[str] = ()
    ) -> Callable[[Values], Tensor]:
        if self.is_built_in:
            return super().outputs_at(x)
        varying = set(self.sites)
        if isinstance(guide, AutoFamily):
            spread = (
                s for s, f in guide.families().items() if f.has_spread() or f.current_drop_rate()
            )
            varying = {*spread, *covered} or varying
        if self.vectorises and not self.is_dense and not self._around(x, varying)[0]:
            return super().outputs_at(x)
        self.frozen.check()
        run = self.run_at(self.network_input(x), varying)
        return lambda values: self._by_element(run(values))

    def outputs_of_one(self, values: Values, x: Batch) -> Tensor:
        return self._by_element(self.run(values, x))

    def activations(self, x: Batch, sites: Collection[str]) -> tuple[int, int]:
        before, after = map(sum, self._around(x, sites))
        return (before, after) if after else (0, before)

    def _around(self, x: Batch, sites: Collection[str]) -> tuple[list[int], list[int]]:
        """The `widths` before the first of these sites, and those from there on."""
        widths = self.widths(x)
        before = [widths[n] for n in takewhile(lambda name: f"net.{name}" not in sites, widths)]
        return before, [*widths.values()][len(before) :]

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
            rows = super().block_rows(x, draws, max(columns, self.likelihood.width(columns) // 2))
            # What the layers before the first random one give is held for all the draws.
            shared = [] if self.is_built_in else self._around(x, self.sites)[0][-1:]
            return max(1, min(rows, SHARED_BUDGET // max([1, *shared])))
        *widths, last = [1, *self.widths(x).values()]
        return max(1, DENSE_BUDGET.get(self.device.type, 1) // max(draws * last, *widths))

    def rows_at_once(self, values: Values, x: Batch) -> int:
        if self.is_dense:
            return count_examples(x)  # Its block was cut to its activations.
        before, after = self._around(x, self.sites)
        drawn = max(after, default=1) * self.runner.draws_at_once(values) if self.vectorises else 0
        # Each call of a user's network costs more, so its blocks are larger.
        budget = ACTIVATION_BUDGET.get(self.device.type, 2**20) * (1 if self.is_built_in else 4)
        return max(1, budget // max(1, drawn, *before, *after))

    def widths(self, x: Batch) -> dict[str, int]:
        """How many numbers each matrix gives for one row like those of `x`, in the order of use."""
        if (key := tuple(part.shape[1:] for part in parts(x))) not in self._widths:
            rows = self.network_input(to_device(take(x, slice(2)), self.device))
            self._widths[key] = self.runner.widths(rows)
        return self._widths[key]

    def _find_layout(self, output: Tensor, weights: Sequence[Any], y: Tensor | None) -> None:
        if self.layout is not None or self.is_built_in:
            return
        shape = output.shape[len(self.leading_axes(weights)[1]) :]
        if len(shape) > 2:
            width = None if self.likelihood.kind == "class" else self.likelihood.width(1)
            self.layout = Layout.of(shape, None if y is None else y.shape, width, self.class_axis)

    def as_argument(self, x: Batch) -> Batch:
        # Inputs that are still to be standardised need all their digits until then.
        return self.network_input(x) if self.input_centre is None else x

    def network_input(self, x: Batch) -> Batch:
        """`x` as the network sees it: standardised if `fit` did so, and in its precision."""
        if (scaling := self.input_scaling) is not None:
            x = scaling.apply(x)  # type: ignore[arg-type]
        return floats_as(x, self.dtype)

    def _point_values(self) -> list[Tensor]:
        pairs = zip(self._point_names, self._points.values(), strict=True)
        return [local_param(name, value) for name, value in pairs]

    @contextmanager
    def predicting(self) -> Iterator[None]:
        with evaluating(self), self.drawing():
            yield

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
