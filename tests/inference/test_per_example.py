"""Per-example noise against one shared draw, for every kind of layer."""

from functools import partial

import pytest
import torch
from torch import nn

import pyro_mcd as mcd
from pyro_mcd.family.noise import TorchNoise
from pyro_mcd.inference.layer_uses import per_example_uses
from pyro_mcd.inference.per_example import UndrawnWeight

DRAWS = 6000


class Net(nn.Module):
    def __init__(self, run, **layers):
        super().__init__()
        self.run, self.parts = run, nn.ModuleDict(layers)

    def forward(self, x):
        return self.run(x, **self.parts).flatten(1)


def summed(layer):
    """A sum over positions shows whether each of them meets the same weights."""
    return Net(lambda x, a: a(x).flatten(2).sum(2), a=layer)


def tied():
    net = Net(lambda x, a, b: b(a(x).sum(1)), a=nn.Embedding(4, 3), b=nn.Linear(3, 4, bias=False))
    net.parts.b.weight = net.parts.a.weight
    return net


def linear(run):
    return lambda: Net(run, a=nn.Linear(3, 3))


def scrambled(x, a):
    """It has an axis of the batch's size, but the examples do not lie along it."""
    return a(x.reshape(4, len(x), 3)).reshape(len(x), 4, 3).sum(1)


TOKENS, STEPS = torch.tensor([2, 0, 2, 2, 1]), torch.ones(4, 3) + torch.eye(4, 3)
CASES = {
    "conv": (lambda: summed(nn.Conv1d(4, 2, 2)), STEPS, 0),
    "grouped": (lambda: summed(nn.Conv2d(4, 4, (2, 1), groups=2)), STEPS[..., None], 0),
    "transposed": (lambda: summed(nn.ConvTranspose1d(4, 2, 2, groups=2)), STEPS, 0),
    "tokens": (lambda: Net(lambda x, a: a(x).sum(1), a=nn.Embedding(4, 3)), TOKENS, 0),
    "time-first tokens": (lambda: Net(lambda x, a: a(x.T).sum(0), a=nn.Embedding(4, 3)), TOKENS, 1),
    "positions": (linear(lambda x, a: a(x).sum(1)), STEPS, 0),
    "time-first": (linear(lambda x, a: a(x.transpose(0, 1)).sum(0)), STEPS, 1),
    "reused": (linear(lambda x, a: a(x[:, 0]) + a(x[:, 1])), STEPS, 0),
    "flattened": (linear(lambda x, a: a(x.flatten(0, 1)).view_as(x).sum(1)), STEPS, None),
    "scrambled": (linear(scrambled), STEPS, None),
    "tied": (tied, TOKENS, None),
}
GUIDES = {
    "dropout": lambda model: mcd.AutoDropout(model, 0.3),
    "wide dropout": lambda model: mcd.AutoDropout(model, 0.3, scale=0.4),
    "mean-field": lambda model: mcd.AutoMeanField(model, init_scale=0.4),
    "mixture": lambda model: mcd.AutoMixture(model, 0.3, init_scale=0.4),
}


def per_example_outputs(model, guide, x, uses):
    noise = TorchNoise()
    weights = [
        UndrawnWeight(q, uses[name], noise, noise) if name in uses else q.rsample()
        for name, q in guide.distributions().items()
    ]
    return model.outputs(weights, x)


@pytest.mark.slow
@pytest.mark.parametrize("guide_name", GUIDES)
@pytest.mark.parametrize("case", CASES)
def test_each_example_has_the_distribution_that_a_shared_draw_gives_it(case, guide_name):
    make, row, axis = CASES[case]
    model = mcd.BNN(make())
    guide, x = GUIDES[guide_name](model), row.expand(20, *row.shape)
    uses = per_example_uses(model, guide, x)
    assert {use.axis for use in uses.values()} == ({axis} - {None})
    if axis is None:
        return
    with torch.no_grad():
        own = torch.cat([per_example_outputs(model, guide, x, uses) for _ in range(DRAWS // 20)])
        draws = [q.sample((DRAWS,)) for q in guide.distributions().values()]
        shared = torch.vmap(lambda *weights: model.outputs(weights, x[:1])[0])(*draws)
    spread = shared.std(0)
    assert ((own.mean(0) - shared.mean(0)).abs() < 0.08 * spread).all()
    assert ((own.T.cov() - shared.T.cov()).abs() < 0.15 * spread.outer(spread)).all()
    # The examples of one batch are all but independent.
    assert (own.view(-1, 20, own.shape[1]).mean(1).std(0) < 0.4 * spread).all()


@pytest.mark.parametrize(
    ("guide", "asked", "large", "small"),
    [
        ("mean-field", "auto", "shared", "per example"),
        ("mean-field", True, "per example", "per example"),
        ("mean-field", False, "shared", "shared"),
        ("mixture", "auto", "per example", "per example"),
    ],
)
def test_by_default_only_mean_fields_large_layers_share_a_draw(guide, asked, large, small):
    # The convolution has few weights, but an example meets each of them at 1,024 positions.
    layers = nn.Conv1d(8, 8, 1), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(8, 1)
    x, options = torch.randn(8, 8, 1024), {"steps": 1, "lengthscale": 1.0, "per_example": asked}
    posterior = mcd.fit(x, x[:, 0, 0], net=nn.Sequential(*layers), guide=guide, **options)
    assert posterior.summary()["noise"].tolist() == [large, large, small, small]


@pytest.mark.filterwarnings("ignore:Training ended before")
def test_a_resumed_fit_draws_as_it_began(tmp_path):
    x, net, path = torch.randn(8, 256), nn.Linear(256, 256), tmp_path / "checkpoint"
    options = {"guide": "mean-field", "steps": 101, "lengthscale": 1.0, "compile": False}
    fit = partial(mcd.fit, x, x.sin(), net=net, checkpoint=path, checkpoint_seconds=1e-9, **options)
    with pytest.raises(ZeroDivisionError):
        fit(per_example=True, callback=lambda *_: 1 / 0)
    with pytest.raises(ValueError, match="belongs to a fit with per_example=True"):
        fit(per_example=False)
    assert fit().summary()["noise"].tolist() == ["per example"] * 2


def test_a_tiny_scale_keeps_a_finite_gradient_under_half_precision():
    net = mcd.bayesian(nn.Linear(3, 2), "mean-field")
    for family in net.guide.families().values():
        family.log_scale.data.fill_(-12)
    with torch.autocast("cpu", torch.float16):
        net(torch.ones(4, 3)).sum().backward()
    assert net.summary()["noise"].tolist() == ["per example"] * 2
    assert net.guide.families()["net.bias"].log_scale.grad.isfinite().all()


def test_narrow_noise_keeps_its_variance_when_rows_are_dropped():
    model = mcd.BNN(summed(nn.Conv1d(4, 2, 2, bias=False)))
    guide, x = mcd.AutoDropout(model, 0.5), STEPS.expand(2, 4, 3)
    next(guide.parameters()).data.zero_()
    uses = per_example_uses(model, guide, x)
    with torch.no_grad():
        own = torch.cat([per_example_outputs(model, guide, x, uses) for _ in range(1500)])
    expected = 1e-3 * STEPS.unfold(1, 2, 1).sum(1).norm()
    assert own.std().item() == pytest.approx(expected.item(), rel=0.06)
