"""Turning checked data into a `Problem`: its device, its precision and its standardisation."""

import copy
import os
from dataclasses import replace

import torch
from torch import Tensor, nn

from pyro_mcd.checks import check_choice
from pyro_mcd.data.dataset import Dataset
from pyro_mcd.data.table_inputs import TableInputs
from pyro_mcd.models.batch import take
from pyro_mcd.models.layers import expects_own_scale
from pyro_mcd.models.likelihoods import LocationScale, as_likelihood
from pyro_mcd.models.probes import Survey
from pyro_mcd.models.treatments import check_usable
from pyro_mcd.tuning.problem import Moments, Problem, Scaling
from pyro_mcd.tuning.settings import Settings


def resolve_device(device: str | torch.device, *, distributed: bool = False) -> torch.device:
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    kind = str(device).partition(":")[0]
    check_choice("device", kind, ("auto", "cpu", "cuda"))
    if kind == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"device is {str(device)!r}, but this torch finds no CUDA device")
    if distributed and str(device) == "cuda":
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device(device)


def scalings(
    data: Dataset, settings: Settings, standardise: bool | None
) -> tuple[Scaling | None, Scaling]:
    """Those of x and y. Left to itself, it spares inputs that a network has expectations of."""
    x_scaling, y_scaling = None, Scaling.unchanged()
    if standardise is False:
        return x_scaling, y_scaling
    spared = standardise is None and settings.net is not None and expects_own_scale(settings.net)
    if data.inputs.are_real and not spared:
        assert isinstance(data.x, Tensor)
        x_scaling = Scaling.of("x", data.moments or Moments.of_inputs(data.x))
    if x_scaling is not None and isinstance(data.inputs, TableInputs):
        # Dividing a rare category's indicator by its spread would make it the largest input.
        spare = torch.tensor(data.inputs.bounded) & x_scaling.unit.isfinite()
        x_scaling = Scaling(x_scaling.centre, x_scaling.unit.masked_fill(spare, 1.0))
    likelihood = as_likelihood(settings.likelihood or "gaussian")
    if data.targets.kind == "real" and isinstance(likelihood, LocationScale):
        y_scaling = Scaling.of("y", Moments.of(data.y))
    return x_scaling, y_scaling


def as_problem(
    data: Dataset,
    net: nn.Module | None,
    units: tuple[Scaling | None, Scaling],
    device: torch.device,
) -> Problem:
    types = [] if net is None else [p.dtype for p in net.parameters() if p.is_floating_point()]
    dtype = types[0] if types else torch.float32
    if dtype not in (torch.float32, torch.float64):
        raise ValueError(f"the network is in {dtype}: pass net.float() and precision='bf16'")
    like = torch.empty(0, dtype=dtype, device=device)
    epochs = None if data.stream is None else data.epoch
    targets = data.targets
    problem = Problem(data.x, data.y, targets.kind, targets.columns, *units, like, None, epochs)
    if net is None:
        return problem
    check_usable(net)
    sample = problem.network_x(take(data.x, slice(2)))
    return replace(problem, survey=Survey.of(copy.deepcopy(net).to(device), sample))
