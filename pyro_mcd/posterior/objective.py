"""How well some posteriors reached what their method aims at."""

from collections.abc import Sequence

from pyro_mcd.posterior.posterior import Posterior


def objective(posteriors: Sequence[Posterior]) -> dict[str, float]:
    """What the one method that fitted all these has to say of them."""
    fits = [posterior._fit for posterior in posteriors]
    return type(fits[0]).objective(fits)
