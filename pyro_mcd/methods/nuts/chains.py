"""One chain of Pyro's NUTS on a flat vector, and whether several agree."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyro
import torch
from pyro import poutine
from pyro.infer import MCMC, NUTS
from pyro.ops.stats import effective_sample_size, split_gelman_rubin
from torch import Tensor

from pyro_mcd._utils.global_state import seeded, threads
from pyro_mcd._utils.notices import notify
from pyro_mcd.methods.base import MAX_R_HAT, Convergence
from pyro_mcd.settings.settings import Settings

# From a point to its potential energy, followed by the gradient of that.
Energy = Callable[[Tensor], Tensor]


@contextmanager
def sampling_conditions() -> Iterator[None]:
    with threads(1), pyro.validation_enabled(False), poutine.block(), torch.enable_grad():
        yield


class _Precomputed(torch.autograd.Function):
    """Hands Pyro a gradient that was worked out with the value."""

    @staticmethod
    def forward(context: Any, flat: Tensor, run: Energy) -> Tensor:
        result = run(flat.detach())
        context.gradient = result[1:]
        return result[0].clone()

    @staticmethod
    def backward(context: Any, *weights: Tensor) -> tuple[Tensor, None]:
        return weights[0] * context.gradient, None


def run_chain(
    energy: Energy, start: Tensor, settings: Settings, seed: int, bar: Any
) -> tuple[Tensor, int]:
    """Its draws, and how many of them diverged."""
    kernel = NUTS(
        potential_fn=lambda point: _Precomputed.apply(point["flat"], energy),
        step_size=0.01,
        max_tree_depth=settings.tree_depth,
    )
    run = MCMC(
        kernel,
        settings.samples,
        initial_params={"flat": start},
        hook_fn=lambda *_: bar.update(),
        disable_progbar=True,
    )
    with sampling_conditions(), seeded(seed, start.device):
        run.run()
    return run.get_samples()["flat"], len(run._diagnostics[0]["divergences"])


def judge(values: Tensor, divergences: int) -> Convergence:
    """`values`, of shape (chains, samples, ...), are the same for equivalent weights."""
    values = values.cpu().double()
    r_hat = float(split_gelman_rubin(values).nan_to_num(np.inf).max())
    convergence = Convergence(r_hat, float(effective_sample_size(values).median()), divergences)
    if not convergence.converged:
        notify(
            f"NUTS has not converged: R-hat on its predictions is up to {r_hat:.2f} (at most "
            f"{MAX_R_HAT} is wanted), with {divergences} divergences. Take it as a rough "
            "reference, or raise samples and tree_depth."
        )
    return convergence
