"""What comes before the first random weight runs once, and every draw is what a whole run gives."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pyro_mcd as mcd

DRAWS = 6


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        return value / 2


def added_in_place(head, h):
    h += head(h).repeat(1, 20)
    return h[:, :2]


def through_two_views(head, h):
    view = h[:, :2]
    view += head(h)
    return h[:, :2] * 1


def scattered(head, h):
    return torch.zeros(len(h), 2).index_add_(1, torch.tensor([1, 0]), head(h.relu_()))


def under_autocast(head, h):
    with torch.autocast("cpu", torch.bfloat16):
        return head(h).float()


# How each ends, and whether its draws can share the trunk.
ENDINGS = {
    "plain": (lambda head, h: head(h), True),
    "in place": (added_in_place, True),
    "scattered": (scattered, True),
    "autocast": (under_autocast, True),
    "checked": (lambda head, h: out if (out := head(h)).isfinite().all() else h, True),
    "data": (lambda head, h: h @ head.weight.data.T, True),
    "two views": (through_two_views, False),
    "item": (lambda head, h: head(h) * head.weight.sum().item(), False),
    "list": (lambda head, h: torch.tensor(head(h).tolist()), False),
    "numpy": (lambda head, h: torch.from_numpy(np.tanh(head(h).numpy())), False),
    "tensors in a list": (lambda head, h: head(h) * torch.tensor([*head.weight[:, 0]]), False),
    "shape": (lambda head, h: head(h) * len(head.weight[head.weight > 0.1]), False),
    "own function": (lambda head, h: Halved.apply(head(h)), False),
}


class Ending(nn.Module):
    def __init__(self, end):
        super().__init__()
        self.trunk, self.head = nn.Linear(3, 40).requires_grad_(False), nn.Linear(40, 2)
        self.end, self.rows = end, 0

    def forward(self, x):
        self.rows += len(x)
        return self.end(self.head, self.trunk(x))


@pytest.mark.parametrize("name", ENDINGS)
@torch.no_grad()
def test_each_draw_is_what_the_plain_network_gives_with_its_weights(name):
    torch.manual_seed(0)
    (end, shares), x = ENDINGS[name], torch.randn(5, 3)
    model, plain = mcd.BNN(net := Ending(end)), net
    weights, biases = torch.randn(DRAWS, 2, 40), torch.randn(DRAWS, 2)
    outputs = model.outputs_at(x)
    model.net.rows = 0
    found = torch.cat([outputs([weights[at], biases[at]]) for at in (slice(3), slice(3, None))])
    for draw, weight, bias in zip(found, weights, biases, strict=True):
        plain.head.load_state_dict({"weight": weight, "bias": bias})
        tolerance = 0.1 if name == "autocast" else 1e-4
        torch.testing.assert_close(draw, plain(x), atol=tolerance, rtol=1e-4)
    assert (model.net.rows == len(x)) == shares


@torch.no_grad()
def test_noise_before_the_first_weight_is_drawn_again_for_each_draw():
    model = mcd.BNN(Ending(lambda head, h: head(h + torch.randn_like(h))))
    same = [weight.expand(DRAWS, *weight.shape) for weight in model.initial_weights()]
    assert len(model.outputs_at(torch.ones(1, 3))(same)[:, 0, 0].unique()) == DRAWS


class Counted(nn.Sequential):
    """A trunk and a last layer. It counts the rows that go through the trunk."""

    rows = 0

    def forward(self, x):
        Counted.rows += len(x)
        return super().forward(x)


def trunk_and_head(kind, classes, rate=0.3):
    if kind == "table":
        trunk, head = [nn.Flatten(), nn.Linear(16, 30), nn.Tanh()], [nn.Linear(30, classes)]
    else:
        trunk = [nn.Conv2d(1, 30, 3, padding=1), nn.Tanh()]
        head = [nn.Conv2d(30, classes, 3, padding=1)]
        head += [nn.AdaptiveAvgPool2d(1), nn.Flatten()] * (kind == "convolution")
    drop = nn.Dropout(rate) if kind == "table" else nn.Dropout2d(rate)
    y = torch.randint(classes, (40, 4, 4) if kind == "dense" else (40,))
    return nn.Sequential(Counted(*trunk), drop, *head), torch.randn(40, 1, 4, 4), y


@pytest.mark.parametrize("curvature", [False, True])
@pytest.mark.parametrize("kind", ["table", "convolution", "dense"])
def test_forty_draws_of_the_last_layer_share_the_trunk(kind, curvature):
    torch.manual_seed(0)
    net, x, y = trunk_and_head(kind, classes=2)
    options = {"curvature": True, "layers": "last"} if curvature else {}
    posterior = mcd.adopt(net, x, y, loss="cross-entropy", weight_decay=0.01, **options)
    for rows in (x, DataLoader(TensorDataset(x, y), 16)):
        Counted.rows = 0
        assert posterior.predict(rows, draws=40).mutual_information.max() > 1e-4
        assert Counted.rows < (1.2 + (curvature and kind == "dense")) * len(x)


def test_a_module_for_the_users_own_loop_runs_its_trunk_once():
    net, x, _ = trunk_and_head("convolution", classes=3)
    own, Counted.rows = mcd.bayesian(net, layers=["2"]), 0
    assert own.sample(x, draws=40).std(0).min() > 0
    assert Counted.rows <= 2 * len(x)  # The first call also finds which layer is the first.


@pytest.mark.parametrize("rate", [0.0, 0.3])
def test_the_curvature_of_a_last_layer_is_that_of_a_linear_model_of_its_features(rate):
    torch.manual_seed(0)
    net, x, y = trunk_and_head("table", classes=3, rate=rate)
    features, told = net[0](x).detach(), {"loss": "cross-entropy", "curvature": True}
    whole = mcd.adopt(net, x, y, layers="last", **told).predict(x, draws=8)
    alone = mcd.adopt(net[1:], features, y, **told).predict(features, draws=8)
    np.testing.assert_allclose(whole.probs, alone.probs, atol=1e-4)
    np.testing.assert_allclose(whole.mutual_information, alone.mutual_information, atol=1e-4)


@torch.no_grad()
def test_attention_after_the_first_weight_prints_nothing(capfd):
    def attended(head, h):
        tokens = head(h)[:, None, :, None]
        return nn.functional.scaled_dot_product_attention(tokens, tokens, tokens).flatten(1)

    outputs = mcd.BNN(Ending(attended)).outputs_at(torch.randn(5, 3))
    assert outputs([torch.randn(DRAWS, 2, 40), torch.randn(DRAWS, 2)]).shape == (DRAWS, 5, 2)
    assert not capfd.readouterr().err
