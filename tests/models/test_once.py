"""What comes before the first random weight runs once, and every draw is what a whole run gives."""

import numpy as np
import pytest
import torch
from torch import nn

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
