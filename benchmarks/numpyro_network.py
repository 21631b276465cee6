"""NumPyro's NUTS on the network that `fit` builds with one layer of tanh units."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

from pyro_mcd.likelihoods.location_scale import NOISE_FLOOR, START_NOISE
from pyro_mcd.methods.sampling.potentials import LIKELIHOOD_PRIOR_STD


def function(draw: dict, x: np.ndarray) -> jax.Array:
    return jnp.tanh(x @ draw["w1"] + draw["b1"]) @ draw["w2"] + draw["b2"]


def model(x: np.ndarray, y: np.ndarray, units: int) -> None:
    shapes = {"w1": (x.shape[1], units), "b1": (units,), "w2": (units,), "b2": ()}
    draw = {name: numpyro.sample(name, dist.Normal().expand(s)) for name, s in shapes.items()}
    log_noise = numpyro.sample("log_noise", dist.Normal(np.log(START_NOISE), LIKELIHOOD_PRIOR_STD))
    numpyro.sample("y", dist.Normal(function(draw, x), jnp.exp(log_noise) + NOISE_FLOOR), obs=y)


def function_draws(
    x: np.ndarray, y: np.ndarray, x_new: np.ndarray, units: int, draws: int, seed: int
) -> np.ndarray:
    """Four chains' draws of the function at `x_new`, as (chains, draws, rows) in y's units."""
    inputs, new = ((rows - x.mean(0)) / x.std(0) for rows in (x, x_new))
    run = MCMC(
        NUTS(model),
        num_warmup=min(draws, 1000),
        num_samples=draws,
        num_chains=4,
        # Of NumPyro's ways to run chains on one core, this compiles only once.
        chain_method="vectorized",
        progress_bar=False,
    )
    run.run(jax.random.key(seed), inputs, (y - y.mean()) / y.std(), units)
    values = jax.vmap(jax.vmap(lambda draw: function(draw, new)))(run.get_samples(True))
    return y.mean() + y.std() * np.asarray(values, float)
