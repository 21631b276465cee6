"""Whether a user's network answers in its targets' own units, which must then stay as they are."""

from torch import Tensor, nn

from pyro_mcd._utils.global_state import seeded
from pyro_mcd.data.inputs import try_out
from pyro_mcd.data.problem import Problem
from pyro_mcd.models.layers import copied
from pyro_mcd.models.layout import is_observed

MOST_ROWS, MOST_MULTIPLICATIONS = 256, 1e10
# The largest error, in standard deviations of the targets, at which outputs are in their units.
# Weights must have learned something to count. The part that needs none may be a naive forecast.
WITH_WEIGHTS, WITHOUT_WEIGHTS = 0.7, 2.0
# Weights are shrunk by this and not set to zero, because a network may divide by one.
SHRUNK, NOTHING = 1e-12, 1e-6


def answers_in_own_units(net: nn.Module, problem: Problem) -> bool:
    """Whether its untrained outputs are nearer the targets as they are than standardised ones.

    It is tried as it is, which shows if it was trained on them, and with its weights at zero,
    which shows what it adds by itself, such as the mean of its window.
    """
    assert problem.profile is not None
    most = MOST_MULTIPLICATIONS / max(1, problem.profile.multiplications)
    with seeded(0):  # A loader draws from torch's global generator.
        batch = next(problem.data.batches(0))
    x, y, _ = batch.take(slice(min(MOST_ROWS, max(2, int(most)))))
    x, spare = problem.network_x(x), copied(net).to(problem.like.device)
    outputs = _locations(try_out(spare, x), problem, y)
    for parameter in spare.parameters():
        parameter.data.mul_(SHRUNK if parameter.is_floating_point() else 1)
    added = _locations(try_out(spare, x), problem, y)
    if outputs.shape != y.shape:  # Fitting goes on to explain that.
        return False
    adds = bool(added.norm() > NOTHING * outputs.norm())
    return _are_nearer(outputs, y, problem, WITH_WEIGHTS) or (
        adds and _are_nearer(added, y, problem, WITHOUT_WEIGHTS)
    )


def _locations(output: Tensor, problem: Problem, y: Tensor) -> Tensor:
    layout = problem.data.targets.layout
    by_element = output if layout is None else layout.by_element(output)
    return by_element[..., : y.shape[-1]].cpu().double()


def _are_nearer(outputs: Tensor, y: Tensor, problem: Problem, tolerance: float) -> bool:
    def size(errors: Tensor) -> float:
        return float(errors[is_observed(y)].square().mean().sqrt())

    scaling = problem.y_scaling
    is_near = size((y - outputs) / scaling.unit) < tolerance
    # Outputs that are near the standardised targets too are read in the way that is nearer.
    return is_near and size(scaling.apply(y) - outputs) > min(size(y - outputs), WITHOUT_WEIGHTS)
