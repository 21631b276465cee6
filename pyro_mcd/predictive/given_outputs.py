"""Draws of a network's output that the user has made, as the source of a prediction."""

import copy
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np
import pyro
import torch
from torch import Tensor

from pyro_mcd._utils.checks import check_positive
from pyro_mcd.data.targets import Targets
from pyro_mcd.likelihoods.base import Likelihood, as_likelihood
from pyro_mcd.likelihoods.heteroscedastic import READINGS, Heteroscedastic
from pyro_mcd.likelihoods.location_scale import START_NOISE
from pyro_mcd.models.base import OUTPUT_BUDGET
from pyro_mcd.models.layout import Layout, cut_to
from pyro_mcd.predictive.fitted_likelihood import fitted_to
from pyro_mcd.predictive.mixture import Mixture
from pyro_mcd.predictive.ready_block import ReadyBlock

UNKNOWN_NOISE = (
    "the outputs do not say how noisy the targets are. Give from_outputs held_out=(outputs, y) "
    "to fit that to other rows, or noise= if you know its scale."
)


class GivenOutputs:
    """A counterpart of `Draws`."""

    def __init__(
        self, outputs: Any, likelihood: str | Likelihood, class_axis: int | None, seed: int
    ) -> None:
        self._likelihood: Any = copy.deepcopy(as_likelihood(likelihood)).to("cpu", torch.float64)
        self._is_named, self._seed = isinstance(likelihood, str), seed
        outputs = _as_draws(outputs)
        self.count, self.rows = outputs.shape[:2]
        self.targets = _targets(outputs.shape[1:], self._likelihood, class_axis)
        self._outputs = self._by_element(outputs)

    def _by_element(self, outputs: Tensor) -> Tensor:
        """With a last axis of what the likelihood reads together."""
        layout, has_classes = self.targets.layout, self.targets.kind == "class"
        outputs = layout.by_element(outputs) if layout else torch.atleast_3d(outputs)
        # A class may be ruled out by a logit of minus infinity.
        if not (outputs.amax(-1) if has_classes else outputs).isfinite().all():
            raise ValueError("the outputs hold NaN or infinity")
        if has_classes and outputs.min() >= 0 and ((outputs.sum(-1) - 1).abs() < 1e-4).all():
            raise ValueError("the outputs are probabilities, but must be logits: pass their log")
        return outputs

    def find_noise(self, noise: Any, held_out: tuple[Any, Any] | None) -> bool:
        """Whether the likelihood's own parameters are known, once these have been used."""
        own, name = self._likelihood, type(self._likelihood).__name__
        is_free = any(parameter.requires_grad for parameter in own.parameters())
        is_new = own.learns_noise and bool(((own.log_noise.exp() - START_NOISE).abs() < 1e-7).all())
        if noise is not None and held_out is not None:
            raise ValueError("give noise or held_out, not both: each says what the noise is")
        if (noise is not None and not own.learns_noise) or (held_out is not None and not is_free):
            raise ValueError(f"this {name} likelihood has no level of noise that is left to set")
        if held_out is not None:
            self._likelihood = fitted_to(own, *self._as_table(*held_out))
        elif noise is not None:
            scales = noise.flatten() if isinstance(noise, Tensor) else np.ravel(noise)
            self._set_noise([check_positive("noise", each) for each in scales.tolist()])
        elif is_new and isinstance(own, Heteroscedastic):
            self._set_noise([1.0])
        elif is_free and (is_new or self._is_named):
            if not own.location_is_mean:
                raise ValueError(UNKNOWN_NOISE)
            return False
        return True

    def _set_noise(self, scales: list[float]) -> None:
        if len(scales) not in (1, columns := self.targets.columns):
            raise ValueError(f"noise has {len(scales)} values, but there are {columns} column(s)")
        self._likelihood.log_noise.data = torch.tensor(scales, dtype=torch.float64).log()
        self._likelihood.floor = torch.zeros(len(scales), dtype=torch.float64)
        if isinstance(self._likelihood, Heteroscedastic) and self._likelihood.reading is None:
            self._likelihood.reading = torch.tensor(READINGS["a log standard deviation"])

    def _as_table(self, outputs: Any, y: Any) -> tuple[Tensor, Tensor]:
        """Each element of an image or a sequence is a row. Many are thinned out."""
        outputs = self._by_element(_as_draws(outputs))
        is_alike = (outputs.dim(), outputs.shape[-1]) == (
            self._outputs.dim(),
            self._outputs.shape[-1],
        )
        if not is_alike or len(y) != outputs.shape[1]:
            raise ValueError(
                "held_out must hold draws of the same output, of shape (draws, rows, ...), and "
                "then the targets of those rows"
            )
        y, step = self.targets.encode(y), 1 + outputs.numel() // OUTPUT_BUDGET
        self._likelihood.check_targets(y)
        y = cut_to(y, outputs.shape[1:-1] + y.shape[outputs.dim() - 2 :])
        return outputs.flatten(1, -2)[:, ::step].double(), y.flatten(0, outputs.dim() - 3)[::step]

    def blocks(self, chunks: Iterable[Any], columns: int, together: bool) -> Iterator[ReadyBlock]:
        size = 1 + OUTPUT_BUDGET // self._outputs[:, 0].numel()
        width = math.prod(self._outputs.shape[2:-1]) * columns
        for rows in (slice(start, start + size) for start in range(0, self.rows, size)):
            observation = self._likelihood(self._outputs[:, rows].double())
            yield ReadyBlock(rows, Mixture([observation], self._seed), width)

    def with_own_rows(self, rows: object) -> NoReturn:
        raise TypeError("outputs that were given have no inputs")

    @contextmanager
    def running(self, rows: int) -> Iterator[None]:
        with torch.no_grad(), pyro.validation_enabled(False):
            yield

    def chain_of_each(self) -> None:
        return None


def _as_draws(outputs: Any) -> Tensor:
    """A copy on the CPU, in float32 at least."""
    if isinstance(outputs, Mapping | tuple):
        raise TypeError(
            f"outputs must be one tensor, but is a {type(outputs).__name__}: pass one of its heads"
        )
    if isinstance(outputs, list) and outputs and isinstance(outputs[0], Tensor):
        outputs = torch.stack(outputs)
    drawn = outputs.detach() if isinstance(outputs, Tensor) else torch.tensor(np.array(outputs))
    if drawn.dim() < 2 or not drawn.numel():
        raise ValueError(f"outputs must have shape (draws, rows, ...), got {tuple(drawn.shape)}")
    return drawn.to("cpu", torch.promote_types(drawn.dtype, torch.float32), copy=True)


def _targets(shape: torch.Size, likelihood: Likelihood, class_axis: int | None) -> Targets:
    """Those that one draw of this shape describes."""
    kind, width, layout = likelihood.kind, likelihood.width(1), None
    columns, spare = divmod(shape[1:].numel(), width)
    if len(shape) > 2:
        layout = Layout.of(shape, None, None if kind == "class" else width, class_axis)
        columns = layout.width if kind == "class" else 1
    elif kind == "class" and columns < 2:
        raise ValueError(
            "a categorical likelihood needs the shape (draws, rows, classes). For one logit in "
            "each row, pass 'bernoulli'."
        )
    elif spare:
        raise ValueError(
            f"a {type(likelihood).__name__} likelihood needs {width} outputs for each target, but "
            f"a row has {shape[1:].numel()}"
        )
    classes = {"class": np.arange(columns), "binary": np.arange(2)}.get(kind)
    flat = kind == "class" or len(shape) == 1 or columns == 1 < width
    return Targets(kind, columns, flat and not layout, None, classes, layout=layout)
