import os
from contextlib import suppress

import matplotlib
import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from cuda_stand_in import cuda_stand_in
from matplotlib import pyplot

import pyro_mcd as mcd

matplotlib.use("agg")
with suppress(ImportError):  # scripts/gpu-check runs the CUDA tests without it.
    from hypothesis import settings

    settings.register_profile(
        "quick", max_examples=30, deadline=None, derandomize=True, database=None
    )
    settings.load_profile("quick")
torch.set_num_threads(1)

# Everything that `fit` would otherwise spend time choosing.
FIXED = {"hidden": (16,), "lengthscale": 1.0, "ensemble": 1, "steps": 20}


def pytest_addoption(parser):
    parser.addoption("--cuda-stand-in", action="store_true", help="fit on an imaginary GPU")


def pytest_configure(config):
    # Only the tests that ask for a GPU see one. Processes that the others start inherit this.
    if config.option.markexpr != "cuda":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_collectstart():
    # Networks that a module builds on import get the same weights in every run.
    pyro.set_rng_seed(0)


def pytest_fixture_setup(fixturedef):
    # A shared fixture is built for whichever test comes first, before that test is seeded.
    if fixturedef.scope != "function":
        pyro.set_rng_seed(0)


def pytest_runtest_setup(item):
    has_gpu = item.config.option.cuda_stand_in or torch.cuda.is_available()
    if item.get_closest_marker("cuda") and not has_gpu:
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _fit_on_the_stand_in(request, monkeypatch):
    """With --cuda-stand-in, every fit that names no device must end up on its GPU."""
    if not request.config.option.cuda_stand_in:
        yield
        return
    real = mcd.fit

    def fit(*args, **keywords):
        if "device" in keywords:
            return real(*args, **keywords)
        if keywords.get("model"):
            keywords["device"] = "cuda"  # It would stay on the CPU.
        if not keywords:
            keywords["steps"] = 20  # The whole search would take minutes here.
        posterior = real(*args, **keywords)
        for model, guide in posterior.members:
            assert all(t.is_cuda for t in (*model.buffers(), *guide.parameters())), "not on the GPU"
        return posterior

    monkeypatch.setattr(mcd, "fit", fit)
    with cuda_stand_in():
        yield


@pytest.fixture(autouse=True)
def _clean_state():
    pyro.clear_param_store()
    pyro.set_rng_seed(0)
    yield
    pyplot.close("all")


@pytest.fixture(autouse=True)
def _no_shared_generator(request):
    """A test that draws from its module's generator gets rows that depend on the tests' order."""

    def states():
        values = vars(request.module).values()
        return [g.bit_generator.state for g in values if isinstance(g, np.random.Generator)] + [
            g.get_state().tolist() for g in values if isinstance(g, torch._C.Generator)
        ]

    before = states()
    yield
    assert states() == before, "give the test a generator of its own"


@pytest.fixture
def rng():
    """Its numbers differ from those of seed 0, with which the modules make their rows."""
    return np.random.default_rng(1)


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
        if np.asarray(x[y] if isinstance(y, str) else y).dtype.kind == "f":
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


@pytest.fixture(scope="session")
def orchard():
    """A table whose `crop` depends on a number, its absence, a label, a flag and a date."""

    def make(rows=80, seed=0):
        rng = np.random.default_rng(seed)
        height = np.where(rng.random(rows) < 0.1, np.nan, rng.normal(size=rows).round(3))
        kind, watered, day = rng.integers(3, size=rows), rng.random(rows) < 0.5, rng.random(rows)
        crop = np.nan_to_num(height, nan=4) + np.array([0, 4, -2])[kind] + 3 * watered + 4 * day
        return pd.DataFrame(
            {
                "height": height,
                "kind": np.array(["apple", "pear", "plum"])[kind],
                "watered": watered,
                "picked": pd.Timestamp("2020-01-01") + pd.to_timedelta((300 * day).round(), "D"),
                "crop": crop + 0.1 * rng.normal(size=rows),
            }
        )

    return make
