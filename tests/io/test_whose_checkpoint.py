"""A checkpoint belongs to the fit that has its rows, and whose code computes the same."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import pyro_mcd as mcd

X = torch.randn(100, 3, generator=torch.Generator().manual_seed(0))
Y = 2 * X[:, 0] + X[:, 1].sin()
pytestmark = pytest.mark.filterwarnings("ignore:(Training ended before|.*began from other weights)")


def network(activation=torch.relu, names="ab", shift=0.0):
    """With a random start, and a last layer of zeros that would hide the rest."""

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.add_module(names[0], nn.Linear(3, 8))
            self.add_module(names[1], nn.Linear(8, 1))
            nn.init.zeros_(self.get_submodule(names[1]).weight)
            self.register_buffer("shift", torch.tensor([1.0, shift, 0.0]))

        def forward(self, x):
            first, last = self.children()
            return last(activation(first(x + self.shift)))

    return {"net": type(names, (Network,), {})(), "drop_rate": 0.1, "lengthscale": 1.0}


def model(
    prior=10.0,
    noise=dist.Normal,
    name="w",
    lone_row=1.0,
    inputs=torch.clone,
    link=torch.clone,
    **more,
):
    def function(x, y=None):
        weights = pyro.sample(name, dist.Normal(0.0, prior).expand([3]).to_event(1))
        offset = pyro.param(f"{name}_offset", lambda: torch.randn(()))
        scale = torch.where(x[:, 0] == X[37, 0], lone_row, 1.0)
        with pyro.plate("rows", len(x)):
            pyro.sample("y", noise(inputs(x) @ link(weights) + offset, scale), obs=y)

    function.__name__ = name
    return {"model": function, "guide": "mean-field", "learning_rate": 0.05} | more


def deep(activation=nn.ReLU):
    """Next to nothing of its first layer reaches its output."""
    later = (layer for _ in range(8) for layer in (nn.Linear(4, 4), nn.Sigmoid()))
    return network() | {
        "net": nn.Sequential(nn.Linear(3, 4), activation(), *later, nn.Linear(4, 1))
    }


def likelihood(family=dist.Normal, name="Mine"):
    class Own(mcd.Likelihood):
        def forward(self, output):
            return family(output, 2.0)

    return {"likelihood": type(name, (Own,), {})(), "hidden": (4,), "lengthscale": 1.0}


def prior(given=dist.Laplace(0.0, 1.0)):  # noqa: B008
    return {"prior": given, "hidden": (4,), "likelihood": "gaussian"}


def guide(family=dist.Normal, name="q"):
    def draw(x, y=None):
        loc = pyro.param(name, torch.zeros(3))
        pyro.sample("w", family(loc, 0.1).to_event(1))

    return model(guide=lambda _: draw)


def loss(weight=1.0, guide="mean-field"):
    class Own(Trace_ELBO):
        def loss_and_grads(self, model, guide, *args):
            return super().loss_and_grads(model, pyro.poutine.scale(guide, weight), *args)

    return model(loss=Own(), guide=guide)


def sampled(activation=torch.relu):
    net = network(activation)["net"]
    return {"net": net, "guide": "mclmc", "chains": 2, "samples": 4, "thinning": 1, "steps": None}


def with_state():
    layers = nn.Linear(3, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.utils.spectral_norm(nn.Linear(4, 1))
    net = nn.Sequential(*layers)
    net(torch.randn(5, 3))  # Its running statistics are random too.
    return network() | {"net": net}


def fit(path, options, x=X, y=Y):
    if "hidden" in options:
        options = options | {"guide": "map"}
    return mcd.fit(x, y, checkpoint=path, compile=False, **{"steps": 3} | options)


@pytest.mark.parametrize(
    ("make", "edits", "cause"),
    [
        (network, [{"activation": a} for a in (torch.tanh, functional.leaky_relu)], "computed"),
        (network, [{"shift": 0.1}], "frozen weights or buffers, first at 'shift'"),
        (deep, [{"activation": nn.ELU}], "computed something else, first at 'net.2'"),
        (model, [{"prior": 0.02}, {"prior": 10.1}], "computed something else, first at 'w'"),
        (
            model,
            [{"noise": dist.Laplace}, {"lone_row": 2.0}, {"link": abs}],
            "something else, first at 'y'",
        ),
        (likelihood, [{"family": dist.Laplace}], "likelihood computed something else"),
        (prior, [{"given": dist.Laplace(0.0, 0.9)}], "prior or likelihood computed"),
        (guide, [{"family": dist.Laplace}], "guide drew something else"),
        (loss, [{"weight": 0.5}], "loss computed something else"),
        (partial(loss, guide=AutoNormal), [{"weight": 0.5}], "loss computed something else"),
        (
            partial(model, guide=AutoNormal),
            [{"guide": partial(AutoNormal, init_scale=0.5)}],
            "guide drew something else",
        ),
    ],
)
def test_edited_code_is_refused(tmp_path, make, edits, cause):
    fit(path := tmp_path / "c", make())
    before = path.read_bytes()
    for edit in edits:
        with pytest.raises(ValueError, match=f"{cause}.* delete it to start again"):
            fit(path, make(**edit))
    assert path.read_bytes() == before


def test_an_edit_shows_even_if_the_targets_are_far_from_the_models_mean(tmp_path):
    fit(tmp_path / "c", model(), y=Y + 1e5)
    with pytest.raises(ValueError, match="first at 'the mean of y'"):
        fit(tmp_path / "c", model(inputs=torch.tanh), y=Y + 1e5)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:MCLMC has not converged")
def test_chains_know_their_network_too(tmp_path):
    first, again = (fit(tmp_path / "c", sampled()).predict(X, 4).mean for _ in range(2))
    np.testing.assert_array_equal(first, again)
    with pytest.raises(ValueError, match="computed something else"):
        fit(tmp_path / "c", sampled(torch.tanh))


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (network, {"names": "uv"}),
        # As another machine might round it.
        (network, {"activation": lambda h: h.relu() * (1 + 1e-6 * (1e4 * h).sin())}),
        (with_state, {}),
        (model, {"name": "slopes"}),
        (likelihood, {"name": "Renamed"}),
        (guide, {"name": "mean"}),
        (loss, {}),
    ],
)
def test_other_names_another_start_or_other_rounding_resume(tmp_path, make, change):
    first = fit(tmp_path / "c", make())
    again = fit(tmp_path / "c", make(**change))
    np.testing.assert_array_equal(again.history, first.history)
    np.testing.assert_allclose(again.predict(X, 4).mean, first.predict(X, 4).mean, atol=1e-4)


def test_a_loader_is_known_by_its_inputs_in_any_order(tmp_path):
    def loader(x, seed):
        order = torch.Generator().manual_seed(seed)
        return DataLoader(TensorDataset(x, Y), 25, shuffle=True, generator=order)

    first, again = (fit(tmp_path / "c", network(), loader(X, seed), None) for seed in (0, 1))
    np.testing.assert_array_equal(again.predict(X, 4).mean, first.predict(X, 4).mean)
    with pytest.raises(ValueError, match="other rows"):
        fit(tmp_path / "c", network(), loader(X.flip(1), 0), None)


def test_an_earlier_releases_checkpoint_of_another_fit_is_left_alone(tmp_path):
    old = Path(__file__).with_name("format_3") / "checkpoints" / "built_in.checkpoint"
    with pytest.raises(ValueError, match="other data, settings or seed"):
        fit(shutil.copy(old, tmp_path / "c"), network())
    assert (tmp_path / "c").read_bytes() == old.read_bytes()
