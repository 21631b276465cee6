"""The one way from what the user has trained, and its rows, to a `Posterior`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from pyro_mcd._utils.checks import check_count
from pyro_mcd._utils.notices import collected_notices, notify
from pyro_mcd._utils.rows import rows_among
from pyro_mcd.data.arrays import as_array
from pyro_mcd.data.dataset import Dataset
from pyro_mcd.data.problem import Problem
from pyro_mcd.data.reader import Reader
from pyro_mcd.data.reading import read_rows
from pyro_mcd.likelihoods.base import Kind, as_likelihood
from pyro_mcd.likelihoods.named import LIKELIHOOD_OF_KIND
from pyro_mcd.methods.base import Convergence
from pyro_mcd.methods.svi.method import SVIFit
from pyro_mcd.models.base import Found
from pyro_mcd.models.batch import take
from pyro_mcd.models.bnn import BNN
from pyro_mcd.models.layout import is_observed
from pyro_mcd.models.probe import output_shape
from pyro_mcd.models.roles import Layers
from pyro_mcd.models.units import Units
from pyro_mcd.posterior.posterior import Posterior
from pyro_mcd.predictive.draws import Draws
from pyro_mcd.predictive.fitted_likelihood import fitted_to
from pyro_mcd.predictive.member import Member
from pyro_mcd.settings.settings import Settings

# A likelihood is fitted to this many rows of a table, or elements of images and sequences.
NOISE_ROWS, NOISE_ELEMENTS, NOISE_DRAWS = 2000, 50_000, 100


def posterior_of(
    members: list[Member],
    data: Dataset,
    settings: Settings,
    given: frozenset[str] = frozenset(),
    convergence: Convergence | None = None,
) -> Posterior:
    described: dict[str, Any] = {"settings": settings, "given": given, "convergence": convergence}
    return Posterior(SVIFit(inputs=data.inputs, targets=data.targets, members=members, **described))


class TrainedRows:
    """Rows as the trained `settings.net` takes them, and the likelihood that reads its outputs."""

    def __init__(
        self, settings: Settings, x: Any, y: Any, data_size: int | None, device: torch.device
    ) -> None:
        self.data = data = _read(settings, x, y, settings.kind or _kind(settings, x, y))
        self.problem = Problem.for_network(data, settings.net, Units(), device)
        probe, kind, is_dense = self.problem.probe, data.targets.kind, bool(data.targets.layout)
        named = (settings.likelihood if kind == settings.kind else None) or LIKELIHOOD_OF_KIND[kind]
        self.settings, self.likelihood = replace(settings, likelihood=named), as_likelihood(named)
        assert probe is not None
        width = self.likelihood.width(data.targets.columns)
        if kind == "real" and not is_dense and probe.outputs.shape[-1] > width == 1:
            raise ValueError(
                f"the network has {probe.outputs.shape[-1]} outputs, but y has one column; for a "
                "classifier, pass likelihood='categorical', or to adopt loss='cross-entropy'. If "
                "the second output is the noise, pass likelihood='heteroscedastic'."
            )
        probe.check_suits(self.likelihood, width, is_dense)
        with rows_among(data.row_labels):
            self.likelihood.check_targets(data.y)
        self.size = len(data) if data_size is None else check_count("data_size", data_size)

    def model(
        self,
        net: nn.Module,
        lengthscale: Any,
        layers: Layers,
        replaced_dropout: tuple[int, ...] | None = None,
    ) -> BNN:
        model = BNN(
            net,
            lengthscale,
            self.likelihood,
            prior=self.settings.prior,
            temperature=self.settings.temperature or 1.0,
            data_size=self.size,
            layers=layers,
            found=Found(self.data.targets.layout, self.data.has_gaps, replaced_dropout),
        )
        return model.to(self.problem.like.device).eval()

    def posterior(self, members: list[Member], **described: Any) -> Posterior:
        """`described` are settings that follow from the network, and that the user did not give."""
        settings = replace(self.settings, **described)
        return posterior_of(members, self.data, settings, self.settings.names_set)

    def fit_likelihood(self, members: Callable[[], Sequence[Member]], are_held_out: bool) -> None:
        """Give its free parameters the values under which these rows are likeliest.

        Held-out rows err by the draws' spread too, so they are scored under the mixture of draws.
        The training rows have been fitted, so all that their mean output leaves is noise.
        """
        if any(parameter.requires_grad for parameter in self.likelihood.parameters()):
            outputs, y = self._outputs(members())
            outputs = outputs if are_held_out else outputs.mean(0, keepdim=True)
            self.likelihood = fitted_to(self.likelihood, outputs, y).to(self.problem.like.dtype)

    def _outputs(self, members: Sequence[Member]) -> tuple[Tensor, Tensor]:
        """Some rows' outputs under each draw, and their targets. A dense element is a row."""
        data, outputs, targets = self.data, [], []
        is_dense, axes = data.targets.layout is not None, int(data.targets.kind != "class")
        wanted = math.ceil(NOISE_ELEMENTS / data.y[0].numel()) if is_dense else NOISE_ROWS
        draws = Draws(members, len(members) * math.ceil(NOISE_DRAWS / len(members)), 0)
        for x, y, _ in data.batches(0):
            for block in draws.blocks([take(x, slice(wanted))], data.targets.columns, True):
                with block.running():
                    drawn = torch.cat([each.outputs for each in block.drawn])
                outputs.append(drawn.flatten(1, -2).cpu().double())
                targets.append(y[block.rows].flatten(0, -1 - axes))
            if (wanted := wanted - len(y)) <= 0:
                break
        return torch.cat(outputs, 1), torch.cat(targets)


def _read(settings: Settings, x: Any, y: Any, kind: Kind | None) -> Dataset:
    """Text cannot be an output's index, so such labels take the outputs in their sorted order."""
    is_text = not isinstance(y, str | None) and as_array("y", y).dtype.kind in "OUS"
    options = settings.target_options._replace(kind=kind)
    return read_rows(x, y, Reader(options, settings.net, trained=not is_text))


def _kind(settings: Settings, x: Any, y: Any) -> Kind:
    """What y must be, given the network's outputs."""
    with collected_notices():
        data = _read(settings, x, y, None)
    targets, known = data.targets, data.y[is_observed(data.y)]
    if targets.layout is not None:
        return targets.kind
    assert settings.net is not None
    has_one_column = targets.kind == "class" or targets.columns == 1
    if has_one_column and output_shape(settings.net, data.x)[-1] > 1 and not (known % 1).any():
        return "class"
    if not ((known == 0) | (known == 1)).all():
        return "real"
    notify("y has two values, so outputs are read as logits. If they are not, name a likelihood.")
    return "binary"
