import matplotlib
import numpy as np
import pyro
import pytest
import torch
from hypothesis import settings
from matplotlib import pyplot

import pyro_mcd as mcd

matplotlib.use("agg")
settings.register_profile("quick", max_examples=30, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)

# Everything that `fit` would otherwise spend time choosing.
FIXED = {"hidden": (16,), "lengthscale": 1.0, "ensemble": 1, "steps": 20}


@pytest.fixture(autouse=True)
def _clean_state():
    pyro.clear_param_store()
    pyro.set_rng_seed(0)
    yield
    pyplot.close("all")


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture(scope="session")
def fixed():
    return FIXED | {"drop_rate": 0.05, "likelihood": "gaussian"}


@pytest.fixture(scope="session")
def quick_fit():
    """`mcd.fit` with nothing left to tune, and few steps unless told otherwise."""

    def fit(x, y, **options):
        defaults = dict(FIXED)
        if "net" in options:
            del defaults["hidden"]
        if options.get("guide", "dropout") == "dropout":
            defaults["drop_rate"] = 0.05
        if np.asarray(y).dtype.kind == "f":
            defaults["likelihood"] = "gaussian"
        return mcd.fit(x, y, **(defaults | options))

    return fit


@pytest.fixture(scope="session")
def line():
    """Three inputs, a linear signal, and noise with a standard deviation of 0.5."""

    def make(rows=100, seed=0):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(rows, 3))
        return x, x @ [1.0, -2.0, 0.5] + 0.5 * rng.normal(size=rows)

    return make
