"""Whether a guide's training has converged, which only more training can show.

Its curve cannot, since a learning rate that decays to zero flattens any curve.
"""

import numpy as np

from pyro_mcd._utils.notices import DivergenceError, collected_notices
from pyro_mcd.data.dataset import Dataset
from pyro_mcd.posterior.posterior import Posterior

# The ELBO is a mean over this last share of a run. A shorter run than this gives too few values.
LAST_SHARE, FEWEST_STEPS = 0.2, 100
# A gain counts if it is beyond noise, and above both of these in nats. A Gaussian whose spread is
# off by a seventh costs the second.
STANDARD_ERRORS, NATS, NATS_PER_PARAMETER = 3, 1.0, 0.02
# Far fewer than the steps of the sampler that such a fit is measured against.
MOST_STEPS = 64_000


def has_converged(posterior: Posterior, data: Dataset, seed: int) -> bool:
    """Whether as many steps again would leave its ELBO where it is."""
    return _steps(posterior) >= FEWEST_STEPS and _doubled(posterior, data, seed)[1]


def until_converged(
    posterior: Posterior, data: Dataset, seed: int
) -> tuple[Posterior, float, bool]:
    """Double its steps while that gains.

    It gives the last fit, the seconds that this fit's records leave out, and whether it converged.
    """
    seconds = sum(each.seconds for each in posterior.records)
    while True:
        further, converged = _doubled(posterior, data, seed)
        if further is posterior:
            break
        posterior, seconds = further, seconds + sum(each.seconds for each in further.records)
        if converged or 2 * _steps(posterior) > MOST_STEPS:
            break
    return posterior, seconds - sum(each.seconds for each in posterior.records), converged


def _doubled(posterior: Posterior, data: Dataset, seed: int) -> tuple[Posterior, bool]:
    """With as many steps again, unless those diverge; and whether they gained nothing."""
    steps = _steps(posterior)
    try:
        with collected_notices():  # The first fit has given them.
            further = posterior.train_further(
                data.rows,
                data.labels,
                sample_weight=data.weights,
                steps=steps,
                seed=seed + steps,
                progress=False,
            )
    except DivergenceError:
        return posterior, False
    if further.interrupted:
        raise KeyboardInterrupt
    weights = [1 / (posterior.settings.temperature or 1), -1]
    elbo = np.mean([record.terms @ weights for record in further.records], 0)
    last = round(LAST_SHARE * steps)
    before, after = elbo[steps - last : steps], elbo[-last:]
    error = np.sqrt((before.var() + after.var()) / last)
    least = NATS_PER_PARAMETER * posterior.parameter_count / len(posterior.records)
    return further, bool(after.mean() - before.mean() <= max(STANDARD_ERRORS * error, NATS, least))


def _steps(posterior: Posterior) -> int:
    return len(posterior.records[0].terms)
