"""Whether training has brought a hand-written model's latent variables to rest."""

import torch

from pyro_mcd._utils.global_state import seeded
from pyro_mcd._utils.notices import notify
from pyro_mcd.data.problem import Problem
from pyro_mcd.models.batch import take
from pyro_mcd.models.hand_written.model import HandWritten
from pyro_mcd.predictive.member import Member

DRAWS, PARTS, MOST_ROWS = 32, 16, 2000
# Of a mean gradient over its standard error: about six posterior standard deviations.
LARGEST_T = 9.0


@torch.enable_grad()
def report_unsettled(member: Member, problem: Problem, seed: int) -> None:
    """At the optimum of any guide with a location, the mean gradient of the log joint is zero."""
    model, names = member.model, list(member.model.sites)
    if not isinstance(model, HandWritten):
        return
    free = [n for n, site in model.sites.items() if site.role == "latent" and not site.transform]
    if not (free and model.signature.takes_batches):
        return
    drawn, gradients = member.guide.sampler(names, DRAWS, seed)(range(DRAWS)), []
    with seeded(seed):
        batches = torch.randint(problem.size, (DRAWS, min(MOST_ROWS, -(-problem.size // PARTS))))
    for rows, *values in zip(batches, *drawn, strict=True):
        leaves = {n: v.detach().requires_grad_() for n, v in zip(names, values, strict=True)}
        joint = model.log_joint(leaves, take(problem.x, rows), problem.y[rows])
        gradients.append(
            torch.autograd.grad(joint, [leaves[n] for n in free], materialize_grads=True)
        )
    unsettled = []
    for name, each in zip(free, zip(*gradients, strict=True), strict=True):
        spread, mean = torch.std_mean(torch.stack(each).double(), 0)
        # A point estimate's gradient has no spread where the rows play no part in it.
        varies = spread > 1e-6 * mean.abs()
        if (varies & (mean.abs() * DRAWS**0.5 > LARGEST_T * spread)).any():
            unsettled.append(name)
    if unsettled:
        notify(
            f"Training ended before the sites {unsettled} had settled, so their posterior is "
            "wrong. Raise steps or learning_rate, or bring x and y nearer to a scale of 1."
        )
