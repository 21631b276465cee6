"""What c340e9d stored of networks and searches that are treated otherwise now.

Never rewrite the files. Each checkpoint was cut off after 100 of 130 steps, and each model file is
of the whole fit. For "architecture" the search began with one hidden unit, so that this stage won.
Each `state_dict` is from after 20 steps of SVI, with a lengthscale of 2 unless that was learned.
Starting weights are binary fractions, so that their digests are the same on every machine.
"""

import copy
import shutil
from pathlib import Path

import numpy as np
import pyro
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import pyro_mcd as mcd
from pyro_mcd._utils.plain import within

FOLDER = Path(__file__).with_name("format_3") / "networks"
X = np.arange(120).reshape(40, 3) ** 2 % 97 / 32 - 1.5
Y = X[:, 0] - X[:, 1] * X[:, 2]
GIVEN = {"drop_rate": 0.1, "lengthscale": 2.0}

pytestmark = pytest.mark.filterwarnings("ignore:(Training ended before|The parameters)")


class OwnLinear(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(outputs, inputs))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x):
        return nn.functional.linear(x, self.weight, self.bias)


class Shifted(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("shift", torch.tensor([0.5, -0.25, 1.0, 0.0]))

    def forward(self, x):
        return x + self.shift


class LongConvolution(nn.Conv1d):
    """It has few weights, and makes 65,536 multiplications for each row."""

    def forward(self, x):
        return super().forward(x[..., None] * torch.linspace(0, 2, 1024)).mean(-1)


class Network(nn.Sequential):
    def __init__(self, *layers):
        super().__init__(*layers)
        for weights in self.parameters():
            weights.data = (torch.arange(weights.numel()) * 5 % 7 - 3).view_as(weights) / 8

    def __repr__(self):
        """The release knew a network by this text, which torch's versions write differently."""
        return "Network()"


def own_layers():
    return Network(OwnLinear(3, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh(), OwnLinear(4, 1))


def partly_frozen():
    trunk = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)).requires_grad_(False)
    return Network(trunk, Shifted(), nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1))


def large():
    return Network(nn.Linear(3, 8), LongConvolution(8, 8, 1), nn.Tanh(), nn.Linear(8, 1))


CASES = {
    "own_layers": (own_layers, GIVEN),
    "own_last_layer": (own_layers, GIVEN | {"guide": "dropout", "layers": "last"}),
    "frozen": (partly_frozen, GIVEN),
    "frozen_ensemble": (partly_frozen, {"guide": "mean-field", "ensemble": 2}),
    "large": (large, {"guide": "mean-field", "lengthscale": 1.0, "batch_size": 4}),
    "architecture": (None, {"guide": "dropout", "ensemble": 1}),
}
STATES = {
    "own_layers": (own_layers, mcd.AutoDropout, {}),
    "own_last_layer": (own_layers, mcd.AutoDropout, {"layers": "last"}),
    "learned_prior": (own_layers, mcd.AutoMeanField, {"lengthscale": "learned"}),
    "learned_last": (own_layers, mcd.AutoMeanField, {"lengthscale": "learned", "layers": "last"}),
    "frozen": (partly_frozen, mcd.AutoDropout, {}),
    "large": (large, mcd.AutoMeanField, {}),
}


def fit(case, net, **more):
    return mcd.fit(X, Y, net=net, steps=130, compile=False, **CASES[case][1] | more)


def results(posterior):
    prediction = posterior.predict(1.5 * X[:5], draws=16)
    found = prediction.mean, prediction.epistemic_std, prediction.aleatoric_std
    return torch.tensor(np.stack(found))


def losses(model, guide, steps):
    pyro.clear_param_store()
    torch.manual_seed(5)
    svi = pyro.infer.SVI(model, guide, pyro.optim.Adam({"lr": 0.05}), pyro.infer.Trace_ELBO())
    rows = torch.tensor(X).float(), torch.tensor(Y).float()
    return torch.tensor([svi.step(*rows) for _ in range(steps)])


def check(found, name, tolerance):
    expected = load_file(FOLDER / "results.safetensors")[name]
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def state(case, part):
    return within(load_file(FOLDER / "states.safetensors"), f"{case}/{part}/")


def build(case):
    return CASES[case][0] and CASES[case][0]()


@pytest.mark.parametrize("case", CASES)
def test_a_model_file_needs_none_of_the_networks_values_and_changes_none(case, tmp_path):
    net = build(case)
    tensors = net.state_dict() if net else {}
    for tensor in tensors.values():
        tensor.fill_(3)
    posterior = mcd.load(FOLDER / f"{case}.safetensors", net=net)
    check(results(posterior), case, 1e-4)
    posterior.save(tmp_path / "anew")
    check(results(mcd.load(tmp_path / "anew", net=build(case))), case, 1e-4)
    assert all((tensor == 3).all() for tensor in (net.state_dict() if net else {}).values())


@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_ends_as_it_did_and_opens_again_once_written_anew(case, tmp_path):
    path, net, steps = shutil.copy(FOLDER / f"{case}.checkpoint", tmp_path), build(case), []
    before = copy.deepcopy(net)
    for _ in range(2):
        posterior = fit(case, net, checkpoint=path, callback=lambda step, _: steps.append(step))
        check(results(posterior), case, 2e-3)
    assert steps == [100, 130]
    if net:
        torch.testing.assert_close(net.state_dict(), before.state_dict(), rtol=0, atol=0)


def test_a_checkpoint_keeps_a_draw_for_each_example_where_a_new_fit_shares_one(tmp_path):
    resumed = fit("large", large(), checkpoint=shutil.copy(FOLDER / "large.checkpoint", tmp_path))
    assert set(resumed.summary()["noise"]) == {"per example"}
    check(results(resumed), "large", 1e-4)
    assert "shared" in set(fit("large", large()).summary()["noise"])


def test_a_search_keeps_a_stage_that_is_gone():
    table = mcd.load(FOLDER / "architecture.safetensors").tuning.table
    assert "architecture" in set(table["stage"])


@pytest.mark.parametrize("order", [("model", "guide"), ("guide", "model")])
@pytest.mark.parametrize("case", STATES)
def test_a_state_dict_trains_on_as_it_did(case, order):
    make_net, make_guide, options = STATES[case]
    model = mcd.BNN(make_net(), **options)
    modules = {"model": model, "guide": make_guide(model)}
    for name in order:
        modules[name].load_state_dict(state(case, name))
    check(losses(**modules, steps=3), f"state_{case}", 1e-4)


def test_a_guides_state_alone_leaves_each_site_its_lengthscale():
    model = mcd.BNN(own_layers(), {"net.2.weight": 2.0, "net.2.bias": 4.0})
    mcd.AutoDropout(model).load_state_dict(state("own_layers", "guide"))
    assert list(model.sites) == ["net.2.weight", "net.2.bias"]
    assert model.prior_scales().tolist() == [0.5, 0.25]


def test_a_state_dict_that_lacks_any_other_site_is_refused():
    guide = mcd.AutoDropout(model := mcd.BNN(own_layers()))
    partial = {key: value for key, value in guide.state_dict().items() if "/net/2/" not in key}
    with pytest.raises(RuntimeError, match="Missing key"):
        guide.load_state_dict(partial)
    assert len(model.sites) == 6


def test_a_checkpoint_brings_its_own_buffers_and_leaves_the_networks_alone(tmp_path):
    path, net = shutil.copy(FOLDER / "frozen.checkpoint", tmp_path), partly_frozen()
    for buffer in net.buffers():
        buffer.fill_(3)
    with pytest.warns(mcd.Notice, match="began from other weights"):
        check(results(fit("frozen", net, checkpoint=path)), "frozen", 2e-3)
    assert all((buffer == 3).all() for buffer in net.buffers())
