"""`model(x, y=None)` as a module that trains on batches and predicts new rows."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import pandas as pd
import pyro
import torch
from pyro import poutine
from pyro.distributions.util import scale_and_mask
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor, nn

from pyro_mcd._utils.global_state import seeded, spawn_seed
from pyro_mcd._utils.notices import collected_notices
from pyro_mcd.guides.base import RowGuide
from pyro_mcd.guides.fitted import FittedGuide, Sampler
from pyro_mcd.guides.sites import Initialiser, Message, Site, find_sites
from pyro_mcd.models.base import Model
from pyro_mcd.models.batch import Batch, count_examples, floats_as, to_device
from pyro_mcd.models.hand_written.parameters import OwnParameters
from pyro_mcd.models.hand_written.plates import axis_names, whole_plates

Values = Mapping[str, Tensor]


class NoPriorDrawsError(ValueError):
    """A prior is improper, or gives values that the likelihood cannot take."""


@dataclass(frozen=True)
class CallSignature:
    """How a model is called.

    Attributes:
        flat_x, flat_y: whether the user gave these with one axis.
        float64: whether it needs that precision.
        observed: the name of the site that observes y.
        takes_batches: whether a batch's terms are those of its rows, so that they can be scaled.
    """

    flat_x: bool
    flat_y: bool
    float64: bool = False
    observed: str = ""
    takes_batches: bool = False


class HandWritten(Model):
    """Runs `function` on the rows as they are. `example` is a few rows, to find its sites with.

    With `trained`, its parameters start from those in Pyro's global store.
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
        self.register_buffer("data_size", None)
        with seeded(0, self.device), pyro.validation_enabled(False):
            self.own = OwnParameters(lambda: self._call(*example), trained=trained).to(self.device)
            self.sites = {site.name: site for site in self.latent_sites()}

    @property
    def device(self) -> torch.device:
        return self.example[1].device

    @property
    def dtype(self) -> torch.dtype:
        return torch.float64 if self.signature.float64 else torch.float32

    @property
    def weight_count(self) -> int:
        return sum(site.initial.numel() for site in self.sites.values())

    @property
    def matrices(self) -> list[Site]:
        """The sites that dropout drops."""
        return [site for site in self.sites.values() if site.role == "weight" and site.rows.dims]

    def latent_sites(self, initialiser: Initialiser | None = None) -> list[Site]:
        with pyro.validation_enabled(False):
            return find_sites(self, self.example, {}, initialiser)

    def forward(self, x: Batch, y: Tensor | None = None) -> Any:
        size = self.data_size
        weighting = _Weighting(
            self.signature.observed, 1 if size is None else size / count_examples(x)
        )
        # `Predictive` masks the model. It wants fresh draws, not the targets echoed back.
        predicting = poutine.get_mask() is False
        # The ELBO's word that it samples a KL would come again at every step.
        with weighting, self.own.in_use(), collected_notices():
            return self._call(x, None if predicting else y)

    def _call(self, x: Batch, y: Tensor | None) -> Any:
        if y is not None:
            y = y.to(self.dtype) if y.is_floating_point() else y
            y = y.reshape(len(y)) if self.signature.flat_y else y.reshape(len(y), -1)
        with whole_plates(), nullcontext() if self.device.type == "cpu" else self.device:
            return self._function[0](self.as_argument(x), y)

    def as_argument(self, x: Batch) -> Batch:
        x = floats_as(x, self.dtype)
        return x.reshape(len(x)) if self.signature.flat_x and isinstance(x, Tensor) else x

    def run(self, values: Values, x: Batch, y: Tensor | None = None) -> dict[str, Message]:
        """Its sample sites by name, with these values at the latent ones."""
        with poutine.block(), pyro.validation_enabled(False), _Conditioned(values) as conditioned:
            self(x, y)
        return conditioned.sites

    def observation(self, values: Values, x: Batch) -> Any:
        """The distribution of the targets of `x`."""
        return self.run(values, to_device(x, self.device))[self.signature.observed]["fn"]

    def log_joint(self, values: Values, x: Batch, y: Tensor) -> Tensor:
        terms = [log_density(site).sum() for site in self.run(values, x, y).values()]
        return sum(terms[1:], terms[0])

    def typical_values(self) -> dict[str, Tensor]:
        return {name: constrained(site, site.initial) for name, site in self.sites.items()}

    def prior_sampler(self, seed: int) -> Sampler:
        def draw(draws: range) -> list[Tensor]:
            with (
                torch.no_grad(),
                seeded(spawn_seed(seed, draws.start), self.device),
                _prior_draws(),
            ):
                runs = [self.run({}, *self.example) for _ in draws]
            return [torch.stack([run[site]["value"] for run in runs]) for site in self.sites]

        return draw

    def site_axes(self, weights: bool) -> dict[str, list[str]]:
        sites = self.run(self.typical_values(), *self.example)
        return {
            name: axis_names(site, site["value"].shape, site["fn"].event_dim)
            for name, site in sites.items()
            if name in self.sites and (weights or self.sites[name].role == "latent")
        }

    def summary_under(self, guide: FittedGuide, per_example: Sequence[str] | None) -> pd.DataFrame:
        if isinstance(guide, RowGuide):
            return guide.summary()
        rows = {
            name: {"shape": tuple(value.shape), "role": self.sites[name].role}
            for name, value in self.typical_values().items()
        }
        return pd.DataFrame.from_dict(rows, orient="index").rename_axis("site")


def constrained(site: Site, value: Tensor) -> Tensor:
    return value if site.transform is None else site.transform(value)


def log_density(site: Message) -> Tensor:
    return scale_and_mask(site["fn"].log_prob(site["value"]), site["scale"], site["mask"])


@contextmanager
def _prior_draws() -> Iterator[None]:
    try:
        yield
    except NotImplementedError as error:
        raise NoPriorDrawsError("a prior is improper, so nothing can be drawn from it") from error


class _Weighting(Messenger):
    def __init__(self, site: str, weight: Tensor | float) -> None:
        super().__init__()
        self.site, self.weight = site, weight

    def _pyro_sample(self, message: Message) -> None:
        if message["name"] == self.site:
            message["scale"] = message["scale"] * self.weight


class _Conditioned(Messenger):
    def __init__(self, values: Values) -> None:
        super().__init__()
        self.values = values
        self.sites: dict[str, Message] = {}

    def _pyro_sample(self, message: Message) -> None:
        name = message["name"]
        if site_is_subsample(message) or message["infer"].get("_deterministic"):
            return
        self.sites[name] = message
        if (value := self.values.get(name)) is None:
            return
        if (shape := message["fn"].shape()) != value.shape:
            raise ValueError(
                f"the latent site {name!r} has the shape {tuple(shape)} for some rows and "
                f"{tuple(value.shape)} for others. A latent variable for each row says nothing of "
                "new rows: integrate it out, or train by Pyro's SVI and use from_svi. If the size "
                "is a number of groups, write it as a constant."
            )
        message["value"] = value
