import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import pyro_mcd as mcd

RNG = np.random.default_rng(0)
X = RNG.normal(size=(40, 3)).astype(np.float32)
Y = X[:, 0] - X[:, 1] * X[:, 2]
LABELS = np.digitize(Y, [-0.5, 0.5])


def chain():
    torch.manual_seed(0)
    layers = nn.Linear(3, 5), nn.ReLU(inplace=True), nn.Dropout(0.2), nn.Linear(5, 4, bias=False)
    return nn.Sequential(*layers, nn.SiLU(), nn.Linear(4, 3))


def as_if_unknown(posterior):
    """A hook that does nothing, with which the network has to run as it is written."""
    posterior = copy.deepcopy(posterior)
    for member in posterior.members:
        member.model.net.register_forward_hook(lambda *_: None)
    return posterior


@pytest.mark.filterwarnings("ignore::pyro_mcd.Notice")
@pytest.mark.parametrize("layers", ["all", "last", ["0"], ["3"]])
def test_a_chain_of_layers_predicts_as_its_own_code_does(quick_fit, layers):
    fitted = quick_fit(X, LABELS, net=chain(), steps=2, likelihood="categorical", layers=layers)
    adopted = mcd.adopt(
        chain(), X, LABELS, loss="cross-entropy", keep_dropout=False, curvature=True, layers=layers
    )
    for posterior in (fitted, fitted.with_curvature(X, LABELS), adopted):
        expected = as_if_unknown(posterior).predict(X[:2], 13).mean_draws()
        assert expected.std(0).max() > 1e-5
        np.testing.assert_allclose(posterior.predict(X[:2], 13).mean_draws(), expected, atol=1e-6)


def test_the_built_in_network_predicts_a_row_as_it_does_many(quick_fit):
    options = {"bins": 3, "gate": 1.0, "activation": "tanh", "likelihood": "heteroscedastic"}
    posterior = quick_fit(X, Y, hidden=(4, 4), steps=2, **options)
    found, expected = (p.predict(X[:1], 9) for p in (posterior, as_if_unknown(posterior)))
    np.testing.assert_allclose(found.to_frame(), expected.to_frame(), atol=1e-5)


def replace_a_weight(posterior):
    family = posterior.guide.families()["net.0.weight"]
    name, weight = next(family.named_parameters())
    setattr(family, name, nn.Parameter(weight.detach() + 1))


CHANGES = {
    "guide": lambda p: next(p.guide.parameters()).data.add_(1),
    "new parameter": replace_a_weight,
    "noise": lambda p: p.model.likelihood.scale_noise(2.0),
    "units": lambda p: p.model.input_unit.data.mul_(2),
    "hook": lambda p: p.model.net.register_forward_hook(lambda _, x, y: y + 1),
    "layer": lambda p: p.model.net.__setitem__(1, nn.Tanh()),
}


@pytest.fixture(scope="module")
def trained(quick_fit):
    net = nn.Sequential(nn.Linear(3, 5), nn.ReLU(), nn.Linear(5, 1))
    return quick_fit(X, Y, net=net, steps=2, standardise=True)


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_posterior_shows_in_its_next_prediction(trained, change):
    used, unused = copy.deepcopy(trained), copy.deepcopy(trained)
    before = used.predict(X[:1], 9).to_frame()
    assert used.predict(X[:1], 9).to_frame().equals(before)
    for posterior in (used, unused):
        CHANGES[change](posterior)
    after = used.predict(X[:1], 9).to_frame()
    assert after.equals(unused.predict(X[:1], 9).to_frame())
    assert not after.equals(before)


def test_kept_draws_serve_only_their_own_request_and_are_not_pickled(trained):
    size = len(pickle.dumps(used := copy.deepcopy(trained)))
    for request in [(9, 0), (9, 1), (2000, 1)]:
        expected = copy.deepcopy(trained).predict(X[:1], *request).mean_draws()
        np.testing.assert_array_equal(used.predict(X[:1], *request).mean_draws(), expected)
    assert len(pickle.dumps(used)) < size + 1000
