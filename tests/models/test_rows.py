"""What a row is for each layer, and which parameters get one."""

import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn
from torch.distributions import Normal, kl_divergence
from torch.func import functional_call

import pyro_mcd as mcd
from pyro_mcd.models.rows import REGISTERED

# Each layer, its weight, and an input whose axis 1 has the units that are its rows.
LAYERS = [
    (lambda: nn.Linear(4, 6), (2, 4)),
    (lambda: nn.Conv1d(4, 6, 3), (2, 4, 5)),
    (lambda: nn.Conv2d(4, 6, 3, groups=2), (2, 4, 5, 5)),
    (lambda: nn.Conv2d(4, 8, 3, groups=4, padding=1, padding_mode="reflect"), (2, 4, 5, 5)),
    (lambda: nn.Conv3d(4, 6, 2), (2, 4, 3, 3, 3)),
    (lambda: nn.ConvTranspose1d(4, 6, 3), (2, 4, 5)),
    (lambda: nn.ConvTranspose2d(4, 6, 2, stride=2, groups=2), (2, 4, 3, 3)),
    (lambda: nn.ConvTranspose3d(4, 6, 2), (2, 4, 2, 2, 2)),
]


def posterior_of(layer, name, rate=0.4):
    return mcd.AutoDropout(mcd.BNN(layer), rate, scale=1e-12).distributions()[f"net.{name}"]


@pytest.mark.parametrize(("make", "shape"), LAYERS)
def test_a_draw_is_dropout_of_whole_input_channels(make, shape):
    layer, x = make(), torch.randn(shape)
    masks = torch.cartesian_prod(*[torch.tensor([0.0, 1.0])] * 4)
    by_mask = torch.stack([layer(x * m.view(4, *[1] * (x.dim() - 2))) for m in masks])
    seen = []
    for weight in posterior_of(layer, "weight").sample((300,)):
        errors = (by_mask - functional_call(layer, {"weight": weight}, x)).flatten(1).abs().amax(1)
        assert errors.min() < 1e-5
        seen.append(masks[errors.argmin()])
    seen = torch.stack(seen)
    assert (seen.mean(0) - 0.6).abs().max() < 0.1
    assert (seen.T.corrcoef() - torch.eye(4)).abs().max() < 0.2


@pytest.mark.parametrize(
    ("layer", "rows"),
    [
        *((make(), {"weight": 4}) for make, _ in LAYERS),
        (nn.Embedding(7, 3), {"weight": 7}),
        (nn.EmbeddingBag(7, 3), {"weight": 7}),
        (nn.GRU(3, 5), {"weight_ih_l0": 3, "weight_hh_l0": 5}),
        (nn.RNNCell(3, 5), {"weight_ih": 3, "weight_hh": 5}),
        (nn.LSTM(3, 5, proj_size=2), {"weight_hh_l0": 2, "weight_hr_l0": 5}),
        (nn.MultiheadAttention(4, 2), {"in_proj_weight": 12, "out_proj.weight": 4}),
        (nn.MultiheadAttention(4, 2, kdim=3, vdim=5), {"k_proj_weight": 3, "v_proj_weight": 5}),
    ],
)
def test_the_kl_has_one_bernoulli_entropy_per_row(layer, rows):
    for name, count in rows.items():
        q = posterior_of(layer.double(), name)
        prior = torch.distributions.Independent(Normal(q.loc * 0, 1.0), q.loc.dim())
        gaussian = kl_divergence(Normal(q.loc * math.sqrt(0.6), 1e-12), prior.base_dist).sum()
        entropies = (gaussian - kl_divergence(q, prior)) / stats.bernoulli(0.4).entropy()
        assert entropies.item() == pytest.approx(count)
        assert mcd.BNN(layer).summary().rows[name] == count


def test_groups_are_separate_row_mixtures(float64):
    loc = torch.randn(6, 2, 3)
    options = {"row_dims": (-3, -1), "event_dims": 3}
    whole = mcd.RowMixture(loc, 0.9, 0.3, "exact", groups=2, **options)
    halves = [mcd.RowMixture(half, 0.9, 0.3, "exact", **options) for half in loc.chunk(2)]
    value = whole.sample()

    def kl(q):
        return kl_divergence(q, torch.distributions.Independent(Normal(q.loc * 0, 1.0), 3))

    pairs = zip(halves, value.chunk(2), strict=True)
    torch.testing.assert_close(whole.log_prob(value), sum(q.log_prob(v) for q, v in pairs))
    torch.testing.assert_close(kl(whole), sum(map(kl, halves)))


class Affine(nn.Module):
    def __init__(self):
        super().__init__()
        self.matrix, self.shift = nn.Parameter(torch.randn(3, 5)), nn.Parameter(torch.zeros(5))

    def forward(self, x):
        return x @ self.matrix + self.shift


def test_an_unknown_layer_is_reported_until_it_is_registered(monkeypatch, line):
    net = nn.Sequential(Affine(), nn.Linear(5, 1))
    with pytest.warns(mcd.Notice, match="0.matrix.*register_layer"):
        assert mcd.BNN(net).summary().treatment["0.matrix"] == "point estimate"
    monkeypatch.setitem(REGISTERED, Affine, None)
    mcd.register_layer(Affine, matrix=1, shift=())
    assert mcd.BNN(net).summary().rows.tolist() == [3, 0, 5, 0]
    dropped = (posterior_of(net, "0.matrix").sample((50,)).abs() < 1e-9).float().mean(-1)
    assert set(dropped.flatten().tolist()) == {0, 1}
    mcd.register_layer(Affine, matrix=2)
    with pytest.raises(ValueError, match=r"Affine\.matrix is registered"):
        mcd.BNN(net)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 1)
        self.frozen = nn.Linear(3, 4).requires_grad_(False)
        self.body = nn.Sequential(
            nn.Conv1d(1, 2, 1), nn.Flatten(), nn.LayerNorm(8), nn.Linear(8, 4)
        )

    def forward(self, x):
        return self.head(self.body(self.frozen(x)[:, None]))


@pytest.mark.parametrize(
    ("layers", "random"),
    [
        ("all", {"head", "body.0", "body.3"}),
        ("last", {"head"}),
        ("body", {"body.0", "body.3"}),
        (["head", "*.3"], {"head", "body.3"}),
        (nn.Conv1d, {"body.0"}),
    ],
)
def test_choosing_layers(quick_fit, line, layers, random):
    net = Mixed()
    fitted = quick_fit(*line(), net=net, layers=layers)
    summary = fitted.summary()
    chosen = summary.index[summary.treatment == "random"]
    assert {name.rpartition(".")[0] for name in chosen} == random
    assert summary.treatment["frozen.weight"] == "frozen"
    assert ((summary.noise != "") == (summary.treatment == "random")).all()
    trained = dict(fitted.mean_network().net.named_parameters())
    for name, before in net.named_parameters():
        assert torch.equal(trained[name], before) == name.startswith("frozen")


@pytest.mark.parametrize(
    ("net", "layers", "cause"),
    [
        (Mixed(), "tail", "nothing in the network matches 'tail'"),
        (Mixed(), "frozen", "no trainable layer"),
        (nn.Sequential(nn.Embedding(3, 2, max_norm=1)), "all", r"'0' \(Embedding\) has a max_norm"),
        (nn.Sequential(nn.LazyLinear(1)), "all", r"'0' \(LazyLinear\) is lazy"),
    ],
)
def test_what_cannot_be_handled_is_refused_by_name(net, layers, cause):
    with pytest.raises(ValueError, match=cause):
        mcd.BNN(net, layers=layers)


def test_an_ensemble_keeps_trained_layers_and_restarts_fresh_ones(quick_fit, line):
    net = nn.Sequential(nn.Linear(3, 64), nn.Linear(64, 1))
    nn.init.normal_(net[0].weight, std=2.0)
    with pytest.warns(mcd.Notice, match="look trained"):
        fitted = quick_fit(*line(), net=net, ensemble=2, learning_rate=1e-9)
    second = fitted.mean_network(1).net
    np.testing.assert_allclose(second[0].weight.detach(), net[0].weight.detach(), atol=1e-5)
    assert (second[1].weight - net[1].weight).abs().max() > 0.05
