"""Whether several chains agree."""

import numpy as np
import torch
from torch import Tensor

from pyro_mcd._utils.arviz_versions import diagnostic
from pyro_mcd._utils.notices import notify
from pyro_mcd.guides.samples import SampleGuide, unflatten
from pyro_mcd.methods.base import MAX_R_HAT, Convergence
from pyro_mcd.models.base import Model
from pyro_mcd.models.batch import Batch, take
from pyro_mcd.models.hand_written.model import HandWritten

# ArviZ takes a millisecond a number, so it gets at most so many of the outputs and of each site.
JUDGED_ROWS, JUDGED_NUMBERS = 100, 1000


@torch.no_grad()
def judged_values(model: Model, guide: SampleGuide, x: Batch, y: Tensor) -> Tensor:
    """For each chain and draw, numbers that are the same for equivalent weights."""
    rows = slice(None, None, -(-len(y) // JUDGED_ROWS))
    x, y = take(x, rows), y[rows]
    if isinstance(model, HandWritten):
        return _densities_and_latents(model, guide, x, y)
    found = []
    with model.predicting():
        for draws in (unflatten(chain, guide.shapes) for chain in guide.values):
            outputs = model.outputs([draws[site] for site in model.sites], x)
            outputs = (outputs.log_softmax(-1) if model.kind == "class" else outputs).flatten(1)
            found.append(_some(outputs, JUDGED_NUMBERS))
    return torch.stack(found)


def _densities_and_latents(model: HandWritten, guide: SampleGuide, x: Batch, y: Tensor) -> Tensor:
    leading = guide.values.shape[:2]
    terms = [model.row_terms(model.run(guide.at(at), x, y)) for at in torch.arange(leading.numel())]
    densities = torch.stack([t.log_probs().reshape(len(y), -1).sum(1) + rest for t, rest in terms])
    judged = [densities[:, densities.any(0)]]  # A masked row's never varies.
    for name, values in unflatten(guide.values, guide.shapes).items():
        if (site := model.sites[name]).role == "latent":
            judged.append(values if site.transform is None else site.transform.inv(values))
    return torch.cat([_some(each.reshape(*leading, -1), JUDGED_NUMBERS) for each in judged], -1)


def _some(values: Tensor, most: int) -> Tensor:
    """Evenly along the last axis."""
    return values[..., :: max(1, -(-values.shape[-1] // most))]


def judge(values: Tensor, divergences: int, sampler: str, remedy: str) -> Convergence:
    """From `judged_values`, with a notice if the chains do not agree."""
    values = values.cpu().double()
    r_hat = float(
        np.nan_to_num(diagnostic("rhat", values.numpy()), nan=np.inf, posinf=np.inf).max()
    )
    sizes = diagnostic("ess", _some(values, JUDGED_ROWS).numpy())
    convergence = Convergence(r_hat, float(np.median(np.nan_to_num(sizes))), divergences)
    if not convergence.converged:
        notify(
            f"{sampler} has not converged: R-hat on its predictions is up to {r_hat:.3f} (at most "
            f"{MAX_R_HAT} is wanted), with {divergences} divergences. Its draws may predict well, "
            f"but are not the exact posterior. {remedy} On data with little noise, a network's "
            "chains may never mix."
        )
    return convergence
