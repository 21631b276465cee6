"""`model(x, y=None)` as a module that trains on batches and predicts new rows."""

import copy
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import islice
from typing import Any, Self

import pandas as pd
import pyro
import torch
from pyro import poutine
from torch import Tensor, nn
from torch.distributions import Exponential, Gamma, Normal, Transform

from pyro_mcd._utils.global_state import seeded, spawn_seed
from pyro_mcd._utils.indices import checked_indices
from pyro_mcd._utils.notices import collected_notices
from pyro_mcd._utils.plain import Tensors
from pyro_mcd.guides.auto import AutoFamily
from pyro_mcd.guides.fitted import FittedGuide, Sampler
from pyro_mcd.guides.sites import Initialiser, Message, Site, find_sites, is_computed
from pyro_mcd.likelihoods.base import Kind
from pyro_mcd.models.base import Model, Values
from pyro_mcd.models.batch import Batch, count_examples, each, floats_as, take, to_device
from pyro_mcd.models.hand_written.families import (
    CURVED_FAMILIES,
    OutputForm,
    Stacked,
    family_of,
    kind_of,
)
from pyro_mcd.models.hand_written.handlers import AnyValues, Conditioned, ObservedOnly, Weighting
from pyro_mcd.models.hand_written.parameters import OwnParameters
from pyro_mcd.models.hand_written.plates import apart_from_plates, axis_names, whole_plates
from pyro_mcd.models.hand_written.precision import in_float64
from pyro_mcd.models.hand_written.terms import Term, check_support, is_evidence
from pyro_mcd.models.log_likelihood import LogLikelihood

Sites = dict[str, Message]


class NoPriorDrawsError(ValueError):
    """A prior is improper, or gives values that the likelihood cannot take."""


class UnseenGroupError(ValueError, IndexError):
    """New rows index past the end of a site."""


@dataclass(frozen=True)
class CallSignature:
    """How a model is called.

    Attributes:
        flat_x, flat_y: whether the user gave these with one axis.
        float64: whether it takes its rows in that precision.
        promotes: whether the rows need it, so that its own tensors are converted too.
        observed: the name of the site that observes y.
        takes_batches: whether a batch's terms are those of its rows, so that they can be scaled.
    """

    flat_x: bool
    flat_y: bool
    float64: bool = False
    observed: str = ""
    takes_batches: bool = False
    promotes: bool = False


class HandWritten(Model):
    """Runs `function` on the rows as they are. `example` is a few rows, to find its sites with.

    With `trained`, its parameters start from those in Pyro's global store. It is ready once
    `observe` and `find_row_terms` have run.

    Attributes:
        row_axes: for each observed site or factor that has a term for each row, that axis.
        corrects_for_batches: those among them whose scale follows the number of rows, as N / B
            does. Such a scale is no part of a row's likelihood.
    """

    is_hand_written = True

    def __init__(
        self,
        function: Callable[..., Any],
        signature: CallSignature,
        example: tuple[Batch, Tensor],
        *,
        trained: bool = False,
    ) -> None:
        super().__init__()
        # In a tuple, since only what it declares to Pyro is trained.
        owner = getattr(function, "__self__", function)
        self._function = (copy.deepcopy(function) if isinstance(owner, nn.Module) else function,)
        self.signature, self.example = signature, example
        self.row_axes: dict[str, int] = {}
        self.corrects_for_batches: set[str] = set()
        self._computed: list[str] = []
        self._every_layer = False
        self.register_buffer("data_size", None)
        with seeded(0, self.device), pyro.validation_enabled(False):
            run = AnyValues()(lambda: self._call(*example))
            self.own = OwnParameters(run, trained=trained).to(self.device)
            if signature.promotes:
                self.own.double()
            self.sites = {site.name: site for site in self.latent_sites()}

    def observe(self, site: Message) -> None:
        """Take note of what kind of distribution observes y."""
        distribution = Term.of(site).distribution
        self._family_type, self._has_curvature = type(distribution), False
        self._kind, self.class_count = kind_of(distribution)

    def find_row_terms(self) -> None:
        """Tell what belongs to the rows from the rest, by running on fewer and on more of them."""
        (x, y), values = self.example, self.typical_values()
        sizes = len(y), len(y) + 1
        picks = (torch.arange(size) % len(y) for size in sizes)
        first, second = (self.run(values, take(x, rows), y[rows]) for rows in picks)
        for name in (name for name in first if name in second):
            fewer, more = Term.of(first[name]), Term.of(second[name])
            shapes = list(zip(fewer.shape, more.shape, strict=False))
            if is_evidence(first[name]) and sizes in shapes:
                self.row_axes[name] = shapes.index(sizes)
                if not fewer.scale.flatten()[0].double().isclose(more.scale.flatten()[0].double()):
                    self.corrects_for_batches.add(name)
            elif is_computed(first[name]) and fewer.value.shape == more.value.shape:
                self._computed.append(name)

    @property
    def kind(self) -> Kind:
        return self._kind

    @property
    def device(self) -> torch.device:
        return self.example[1].device

    @property
    def dtype(self) -> torch.dtype:
        return torch.float64 if self.signature.float64 else torch.float32

    @property
    def weight_count(self) -> int:
        return sum(site.start.numel() for site in self.sites.values())

    @property
    def matrices(self) -> list[Site]:
        """The sites that dropout drops."""
        return [site for site in self.sites.values() if site.role == "weight" and site.rows.dims]

    @property
    def holds_no_network(self) -> bool:
        return all(site.role == "latent" for site in self.sites.values())

    def with_every_layer_as_weights(self) -> Self:
        """A copy in which even a linear layer with no hidden units beside it can be dropped."""
        model = copy.deepcopy(self)
        model._every_layer = True
        with seeded(0, self.device):
            model.sites = {site.name: site for site in model.latent_sites()}
        return model

    def latent_sites(self, initialiser: Initialiser | None = None) -> list[Site]:
        with pyro.validation_enabled(False):
            return find_sites(self, self.example, {}, initialiser, every_layer=self._every_layer)

    def forward(self, x: Batch, y: Tensor | None = None) -> Any:
        weighting = Weighting(self.row_axes, self.row_weight(count_examples(x)))
        # `Predictive` masks the model. It wants fresh draws, not the targets echoed back.
        y = None if poutine.get_mask() is False else y
        self.report_if_partial(y)
        # The ELBO's word that it samples a KL would come again at every step.
        with weighting, self.own.in_use(), collected_notices():
            return self._call(x, y)

    def _call(self, x: Batch, y: Tensor | None) -> Any:
        if y is not None:
            y = y.to(self.dtype) if y.is_floating_point() else y
            y = y.reshape(len(y)) if self.signature.flat_y else y.reshape(len(y), -1)
        # A model may differentiate with respect to x, as a physics-informed one does.
        x = each(lambda part: part.view_as(part), self.as_argument(x))
        with (
            torch.enable_grad(),
            whole_plates(),
            in_float64() if self.signature.promotes else nullcontext(),
            nullcontext() if self.device.type == "cpu" else self.device,
            checked_indices(self.example[1]),
            ObservedOnly(self.signature.observed, self.masks_missing),
        ):
            return self._function[0](x, y)

    def as_argument(self, x: Batch) -> Batch:
        x = floats_as(x, self.dtype)
        return x.reshape(len(x)) if self.signature.flat_x and isinstance(x, Tensor) else x

    def run(
        self,
        values: Mapping[str, Tensor],
        x: Batch,
        y: Tensor | None = None,
        last: Collection[str] = (),
    ) -> Sites:
        """Its sample sites by name, with these values at the latent ones, and with no weighting."""
        with (
            poutine.block(),
            apart_from_plates(),
            pyro.validation_enabled(False),
            collected_notices(),
            self.own.in_use(),
            Conditioned(values, last) as conditioned,
        ):
            self._call(x, y)
        return conditioned.sites

    def unobserved(self, values: Mapping[str, Tensor], x: Batch) -> Any:
        """The distribution of the targets of `x`, which has no mask."""
        # Without y, a model may leave out its `obs_mask`, and the site then has its own name.
        names = self.signature.observed, self.signature.observed.removesuffix("_observed")
        try:
            name, site = self.run(values, x, last=names).popitem()
        except IndexError as error:
            raise UnseenGroupError(
                f"the model fails on these rows: {error}. If they belong to a group that it has "
                "not seen, give its plate a spare place that no training row uses, fit again, and "
                'predict with that index. See "Predict for a new group" in docs/pyro.md.'
            ) from error
        if name not in names:
            raise ValueError(f"without y, the model has no site {names[0]!r}, so it cannot predict")
        return Term.of(site).distribution

    def outputs(self, values: Values, x: Batch) -> Tensor | Stacked:
        rows, columns = count_examples(x), self.example[1][0].numel()
        drawn = [self.unobserved(draw, x) for draw in self._each_draw(values)]
        if (family := self._family) is None:
            return Stacked.of(drawn, rows, columns, self.device)
        return torch.stack([family.outputs(draw, rows, columns) for draw in drawn])

    def observation(self, outputs: Any) -> Any:
        if (family := self._family) is None:
            return outputs
        return family.make(*outputs.split(self.location_width(outputs), -1))

    @property
    def _family(self) -> OutputForm | None:
        return family_of(self._family_type, self._has_curvature)

    def expose_location(self) -> None:
        if family_of(self._family_type, for_curvature=True) is None:
            raise ValueError(
                f"curvature cannot serve the {self._family_type.__name__} at "
                f"{self.signature.observed!r}. It takes {', '.join(CURVED_FAMILIES)}."
            )
        self._has_curvature = True

    def outputs_of_one(self, values: Values, x: Batch) -> Tensor:
        assert self._family is not None
        distribution = self.unobserved(self._named(values), x)
        return self._family.outputs(distribution, count_examples(x), self.example[1][0].numel())

    def location_width(self, outputs: Tensor) -> int:
        """How many of the outputs are the location, which comes first."""
        return outputs.shape[-1] if self.kind == "class" else self.example[1][0].numel()

    def with_known_noise(self, outputs: Tensor) -> Any:
        location, *others = outputs.split(self.location_width(outputs), -1)
        known = self.observation(torch.cat([location, *(each.detach() for each in others)], -1))
        if self._family is None or self._family.information is None:
            return known
        # A Gaussian with the same information serves as well.
        return Normal(location, self._family.information(known).detach().rsqrt(), False)

    def counts(self, values: Values, x: Batch, y: Tensor) -> Tensor:
        """A waiting time has its observed information, since censoring changes the expected one."""
        counts = super().counts(values, x, y)
        if not issubclass(self._family_type, Exponential | Gamma):
            return counts
        mean = self.function_of(self.outputs_of_one(values, x)).detach().cpu()
        return counts * (y.cpu() / mean).where(counts != 0, 0)

    def transforms(self) -> dict[str, Transform | None]:
        return {name: site.transform for name, site in self.sites.items()}

    def function_of(self, outputs: Any) -> Tensor:
        with pyro.validation_enabled(False):  # Its checks read values, which export cannot.
            observation = self.observation(outputs)
        return getattr(observation, "logits" if self.class_count else "mean")

    def log_likelihood(self, draws: Iterable[Values], x: Batch, y: Tensor) -> LogLikelihood:
        x, given, others = to_device(x, self.device), y.to(self.device), []
        # With no other terms, one draw shows all that is needed: the mask and the scale.
        for draw in islice(draws, None if len(self.row_axes) > 1 else 1):
            term, rest = self.row_terms(self.run(self._named(draw), x, given))
            others.append(rest.detach())
        check_support(self.signature.observed, term, given, discrete_only=True)
        weight = term.weight.detach().expand(term.shape).reshape(len(y), *[-1] * (y.dim() - 1))
        rest = torch.stack(others).cpu().double()
        return LogLikelihood(y, weight.cpu(), rest if len(self.row_axes) > 1 else None)

    def row_terms(self, sites: Sites) -> tuple[Term, Tensor]:
        """The term that observes y, and the sum of each row's others."""
        terms = {name: Term.of(sites[name]) for name in self.row_axes if name in sites}
        for name in self.corrects_for_batches & terms.keys():
            terms[name] = terms[name]._replace(scale=torch.ones((), device=self.device))
        observed = terms.pop(self.signature.observed)
        total = torch.zeros(observed.shape[0], dtype=torch.float64, device=self.device)
        for name, term in terms.items():
            by_row = term.log_probs().movedim(self.row_axes[name], 0)
            total = total + by_row.reshape(len(total), -1).sum(1)
        return observed, total

    def prior_terms(self, sites: Sites) -> Tensor:
        """The sum of those that belong to no row."""
        own = (s for name, s in sites.items() if name not in self.row_axes and not is_computed(s))
        return torch.stack([Term.of(site).log_probs().double().sum() for site in own]).sum()

    def log_prior(self, values: Values) -> Tensor:
        return self.prior_terms(self.run(self._named(values), *self.example)).to(self.dtype)

    def _named(self, values: Values) -> Tensors:
        return dict(zip(self.sites, values, strict=True))

    def _each_draw(self, values: Values) -> Iterator[Tensors]:
        return map(self._named, zip(*values, strict=True))

    def typical_values(self) -> Tensors:
        return {name: constrained(site, site.start) for name, site in self.sites.items()}

    def prior_sampler(self, seed: int) -> Sampler:
        def draw(draws: range) -> list[Tensor]:
            try:
                with seeded(spawn_seed(seed, draws.start), self.device):
                    runs = [self.run({}, *self.example) for _ in draws]
            except NotImplementedError as error:
                message = "a prior is improper, so nothing can be drawn from it"
                raise NoPriorDrawsError(message) from error
            return [torch.stack([run[s]["value"].detach() for run in runs]) for s in self.sites]

        return draw

    def site_axes(self, weights: bool) -> dict[str, list[str]]:
        latents = [name for name, site in self.sites.items() if weights or site.role == "latent"]
        return {
            name: axis_names(site, site["value"].shape, site["fn"].event_dim)
            for name, site in self.run(self.typical_values(), *self.example).items()
            if name in latents or name in self._computed
        }

    def site_values(self, values: Values, names: Sequence[str]) -> Tensors:
        computed = [name for name in names if name in self._computed]
        runs = (
            [self.run(draw, *self.example) for draw in self._each_draw(values)] if computed else []
        )
        return super().site_values(values, names) | {
            name: torch.stack([run[name]["value"].detach() for run in runs]) for name in computed
        }

    def summary_under(self, guide: FittedGuide, per_example: Sequence[str] | None) -> pd.DataFrame:
        if isinstance(guide, AutoFamily):
            return guide.summary()
        rows = {
            name: {"shape": tuple(value.shape), "role": self.sites[name].role}
            for name, value in self.typical_values().items()
        }
        return pd.DataFrame.from_dict(rows, orient="index").rename_axis("site")


def constrained(site: Site, value: Tensor) -> Tensor:
    return value if site.transform is None else site.transform(value)
