"""A posterior from its file."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from pyro_mcd._utils.devices import model_device, resolve_device
from pyro_mcd._utils.turns import in_turn
from pyro_mcd._utils.writing import PathLike
from pyro_mcd.io.model_file import read_model
from pyro_mcd.likelihoods.base import Likelihood
from pyro_mcd.posterior.posterior import Posterior


@in_turn()
@torch.inference_mode(False)
def load(
    path: PathLike,
    *,
    net: nn.Module | None = None,
    model: Callable[..., Any] | None = None,
    likelihood: Likelihood | None = None,
    guide: Callable[..., Any] | None = None,
    prior: Any = None,
    loss: Any = None,
    device: str | torch.device = "auto",
) -> Posterior:
    """Read the posterior that `Posterior.save` wrote.

    The file holds no code, and loading runs none. If any part of the fit was your own code, pass
    that part again. Its weights come from the file.

    Args:
        path: the file to read.
        net: a network of the same class and shapes, if you fitted your own.
        model: your Pyro model, if you fitted one.
        likelihood: an instance of your subclass of `Likelihood`, if you used one.
        guide: your `Family` or your subclass of a guide, or the function that made the guide, if
            it was one such as Pyro's `AutoNormal`.
        prior, loss: these, if they were not plain instances of Pyro's or torch's own classes.
        device: where to put the posterior. "auto" takes CUDA if there is a GPU, except that a
            Pyro model stays on the CPU.

    Returns:
        A `Posterior` that gives the same predictions for the same rows and seed.

    Raises:
        ValueError: if the file is damaged, is not a model file, or comes from a newer release.

    Examples:
        >>> import pyro_mcd as mcd
        >>> import numpy as np
        >>> rng = np.random.default_rng(0)
        >>> x = rng.uniform(-2, 2, size=(200, 1))
        >>> y = 3 * x[:, 0] + rng.normal(0, 0.5, size=200)
        >>> settings = dict(hidden=(20,), drop_rate=(0, 0.01), lengthscale=1.0, steps=300)
        >>> posterior = mcd.fit(x, y, likelihood="gaussian", **settings)
        >>> posterior.save("model.safetensors")
        >>> loaded = mcd.load("model.safetensors")
        >>> np.array_equal(loaded.predict(x).mean, posterior.predict(x).mean)
        True
    """
    place = resolve_device(device if model is None else model_device(device))
    code = {"net": net, "model": model, "likelihood": likelihood, "guide": guide}
    return Posterior(read_model(path, place, **code, prior=prior, loss=loss))
