"""The contract between a Pyro model, whoever wrote it, and all that trains, predicts and scores."""

import copy
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, NamedTuple, Self

import pandas as pd
import pyro
import torch
from pyro import poutine
from pyro.distributions.util import scale_and_mask
from pyro.poutine.util import site_is_subsample
from torch import Tensor, nn
from torch.distributions import Transform

from pyro_mcd._utils.notices import notify
from pyro_mcd._utils.plain import Tensors
from pyro_mcd.guides.fitted import FittedGuide, Sampler
from pyro_mcd.guides.sites import Initialiser, Site, is_computed
from pyro_mcd.likelihoods.base import Kind, Likelihood
from pyro_mcd.models.batch import Batch, count_examples
from pyro_mcd.models.layout import Layout
from pyro_mcd.models.log_likelihood import LogLikelihood

# A tensor for each of a model's `sites`, in their order, with a leading axis if it has many draws.
Values = Sequence[Tensor]

# The most outputs that a block of rows has, over all its draws.
OUTPUT_BUDGET = 2**21


class Found(NamedTuple):
    """What reading the rows, and running the network on them, has shown."""

    layout: Layout | None = None
    has_gaps: bool = False
    replaced_dropout: tuple[int, ...] | None = None


class Model(nn.Module):
    """Called as `model(x, y)`. A batch of B rows counts `data_size` / B times.

    Prediction needs three things of it: its `outputs`, their `observation`, and its
    `log_likelihood`. A row's target has the shape (*positions, columns), where an image's
    positions are its pixels and a table has none. A class has no axis of columns.
    """

    sites: dict[str, Any]
    data_size: Tensor | None
    is_hand_written: ClassVar[bool] = False
    # The rows' likelihood is raised to the power 1 / T, in all that fits it and in no prediction.
    temperature = 1.0
    # Masking costs a small step much, so it is only for targets that have missing elements.
    masks_missing = False
    # What its posterior has beside this model and its guide, in words.
    left_out = ""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("data_size", None)

    def take_rows(self, size: float, found: Found) -> None:
        """Make a copy stand for other rows than those for which it was made."""
        self.data_size = torch.tensor(size, dtype=self.dtype, device=self.device)
        self.masks_missing = found.has_gaps

    def resume(self) -> None:
        """Make a copy ready for more training, on encoded rows."""

    def as_part(self, left_out: str) -> Self:
        """A view of it, which knows what else its posterior has."""
        if left_out == self.left_out:
            return self
        view = copy.copy(self)
        view.left_out = left_out
        return view

    def report_if_partial(self, y: Tensor | None) -> None:
        if y is None and self.left_out:
            notify(
                f"This model and its guide are only a part of the posterior: they lack "
                f"{self.left_out}. Predict from posterior.to_pyro(), which gives the whole."
            )

    def row_weight(self, rows: int) -> Tensor | float:
        """How many times each of a batch's rows counts."""
        size = rows if self.data_size is None else self.data_size
        return size / (rows * self.temperature)

    def log_joint(self, values: Mapping[str, Tensor], x: Batch, y: Tensor) -> Tensor:
        """At these values of the latent sites, with the rows weighted as in training."""
        with poutine.block(), pyro.validation_enabled(False):
            nodes = poutine.trace(poutine.condition(self, dict(values))).get_trace(x, y).nodes
        sites = (site for site in nodes.values() if site["type"] == "sample")
        terms = [
            scale_and_mask(site["fn"].log_prob(site["value"]), site["scale"], site["mask"]).sum()
            for site in sites
            if not (site_is_subsample(site) or is_computed(site))
        ]
        return sum(terms[1:], terms[0])

    def outputs(self, values: Values, x: Batch) -> Any:
        """The parameters of the observation, of shape (draws, rows, *positions, width)."""
        raise NotImplementedError

    def outputs_at(
        self, x: Batch, guide: FittedGuide | None = None, covered: Collection[str] = ()
    ) -> Callable[[Values], Any]:
        """`outputs` for group after group of this guide's draws, to be called without gradients.

        What comes before the first weight that differs between them, or that a curvature has
        `covered`, may run only once.
        """
        return lambda values: self.outputs(values, x)

    def observation(self, outputs: Any) -> Any:
        """The distribution of each element of the targets, under each draw."""
        raise NotImplementedError

    def log_likelihood(self, draws: Iterable[Values], x: Batch, y: Tensor) -> LogLikelihood:
        """The very terms that training sums for these rows. `draws` come one at a time."""
        raise NotImplementedError

    def outputs_of_one(self, values: Values, x: Batch) -> Tensor:
        """Those of one draw, with no axis for it, for rows from `network_input`."""
        raise NotImplementedError

    def network_input(self, x: Batch) -> Batch:
        return x

    def with_known_noise(self, outputs: Tensor) -> Any:
        """The observation as a function of its location, from which curvature is worked out."""
        return self.observation(outputs)

    def expose_location(self) -> None:
        """From now on, give outputs that curvature can move; or say why that cannot be done."""

    def counts(self, values: Values, x: Batch, y: Tensor) -> Tensor:
        """How many times each element of `y` counts in the site that observes it."""
        targets = self.log_likelihood([values], x, y.cpu())
        weight = 1 if targets.weight is None else targets.weight
        return targets.is_observed * weight / self.temperature

    def activations(self, x: Batch, sites: Collection[str]) -> tuple[int, int]:
        """About how many numbers a row like `x`'s gives before these sites, and from them."""
        return 0, self.weight_count

    def transforms(self) -> dict[str, Transform | None]:
        """For each site, the map from real numbers onto its support, if it needs one."""
        return dict.fromkeys(self.sites)

    def function_of(self, outputs: Any) -> Tensor:
        """The expected observation or, for labels, the logits."""
        raise NotImplementedError

    @property
    def kind(self) -> Kind:
        raise NotImplementedError

    @property
    def device(self) -> torch.device:
        raise NotImplementedError

    @property
    def dtype(self) -> torch.dtype:
        raise NotImplementedError

    @property
    def weight_count(self) -> int:
        """How many of its numbers are random."""
        raise NotImplementedError

    @property
    def is_built_in(self) -> bool:
        """Whether it is our MLP, which takes one path and draws no random numbers of its own."""
        return False

    @property
    def is_all_ours(self) -> bool:
        """Whether none of its code or its constants are the user's, so that a trace may be kept."""
        return False

    @property
    def is_dense(self) -> bool:
        """Whether its targets have positions. Its draws are then too large to be held together."""
        return False

    @property
    def noise(self) -> Likelihood | None:
        """The likelihood, if it has learned a noise that may be widened or narrowed."""
        return None

    def block_rows(self, x: Batch, draws: int, columns: int) -> int:
        """For how many rows like `x` the outputs of this many draws may be held."""
        return max(1, OUTPUT_BUDGET // (draws * columns))

    def rows_at_once(self, values: Values, x: Batch) -> int:
        """For how many rows like `x` the activations of these draws may be held."""
        return count_examples(x)

    def predicting(self) -> AbstractContextManager[None]:
        return nullcontext()

    def observation_state(self) -> Tensors:
        """The parameters and buffers that `observation` reads, by name."""
        return {}

    def state(self) -> list[Tensor]:
        """Every parameter and buffer that the model's density depends on."""
        return [*self.parameters(), *self.buffers()]

    def latent_sites(self, initialiser: Initialiser | None = None) -> list[Site]:
        raise NotImplementedError

    def warming_up(self, share: Tensor) -> AbstractContextManager[None]:
        return nullcontext()

    def stop_warming_up(self, share: Tensor | None) -> None:
        """Keep the likelihood as it was at this share of its warm-up. None lets it go on."""

    def log_prior(self, values: Values) -> Tensor:
        """Of one draw."""
        raise NotImplementedError

    def prior_sampler(self, seed: int) -> Sampler:
        raise NotImplementedError

    def as_argument(self, x: Batch) -> Batch:
        """Encoded rows in the form that a call takes."""
        raise NotImplementedError

    def site_axes(self, weights: bool) -> dict[str, list[str]]:
        """The axes of each site that ArviZ gets. A network's sites come only with `weights`."""
        raise NotImplementedError

    def site_values(self, values: Values, names: Sequence[str]) -> Tensors:
        """The draws of some of the sites in `site_axes`."""
        return {
            name: value for name, value in zip(self.sites, values, strict=True) if name in names
        }

    def summary_under(self, guide: FittedGuide, per_example: Sequence[str] | None) -> pd.DataFrame:
        """What each site got. `per_example` names those that training drew for each example."""
        raise NotImplementedError
