"""The replayed step against torch."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import pyro_mcd as mcd
from pyro_mcd.guides.named import GUIDES
from pyro_mcd.inference.engine import compiler
from pyro_mcd.inference.engine.native.library import kernels
from pyro_mcd.inference.engine.native.program import Program
from pyro_mcd.inference.engine.native.recorder import UnsupportedError
from pyro_mcd.likelihoods.named import LIKELIHOODS

pytestmark = pytest.mark.skipif(kernels() is None, reason="needs a C++ compiler")
TRAINED = [name for name, traits in GUIDES.items() if traits.method == "svi"]


def replayed(function, *inputs):
    """It is recorded on other values than it runs on, so none of them can be frozen into it."""
    out = torch.full(function(*inputs).shape, 7.0)
    program = Program(lambda out, *x: out.copy_(function(*x)), [out, *map(torch.ones_like, inputs)])
    program([out, *inputs], 1, 1)
    return out


def check(function, *inputs, tolerance=2e-5):
    expected = function(*inputs).float()
    found = replayed(function, *inputs)
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def with_gradient(function):
    def both(x):
        value = function(leaf := x.detach().requires_grad_())
        return torch.stack([value, *torch.autograd.grad(value, leaf, torch.ones_like(x))]).detach()

    return both


@pytest.mark.parametrize(
    "function",
    [
        *(torch.exp, torch.expm1, torch.log, torch.log1p, torch.sqrt, torch.rsqrt, torch.erf),
        *(torch.tanh, torch.sigmoid, torch.relu, functional.silu, functional.softplus),
        lambda x: x**3 - x**2 + 1 / x,
        lambda x: x.clamp(-1, 2) + x.clamp_min(0.5),
        lambda x: (x * x + 0.01).lgamma(),
        lambda x: torch.where(x < 1, 2 - x, x.add(x, alpha=3)),
        lambda x: functional.binary_cross_entropy_with_logits(x, x.detach() / 9, reduction="none"),
    ],
)
def test_each_formula_and_its_gradient_are_torchs(function):
    x = torch.cat([torch.linspace(-9, 9, 1030), torch.tensor([-95, 80, 1e-6])])
    check(with_gradient(function), x)
    check(function, torch.tensor([torch.nan, 1.0]))


shapes = st.lists(st.sampled_from([1, 2, 3, 17, 40]), min_size=0, max_size=3)


@given(shapes, st.randoms())
def test_any_strides_and_broadcasts_give_torchs_result(shape, random):
    order = random.sample(range(len(shape)), len(shape))
    a = torch.randn([2 * shape[order.index(axis)] for axis in range(len(shape))])
    b = torch.randn([random.choice([1, size]) for size in shape][random.randint(0, 1) :])
    axes = [axis for axis in order if random.random() < 0.5]

    def view(a):
        return a.permute(order)[(slice(1, None, 2),) * len(shape)]

    check(lambda a, b: torch.addcmul(b, view(a), b, value=2).sum(axes), a, b, tolerance=2e-3)
    if axes:
        check(lambda a, b: (view(a) - b).logsumexp(axes), a, b)


@given(*[st.sampled_from([1, 2, 5, 16, 33, 64, 70])] * 3, st.booleans(), st.booleans())
def test_matrix_products_are_torchs(rows, depth, columns, turn_a, turn_b):
    def product(a, b, bias):
        a, b = a.view(depth, rows).T if turn_a else a, b.view(columns, depth).T if turn_b else b
        return torch.addmm(bias, a, b) + a @ b

    check(product, torch.randn(rows, depth), torch.randn(depth, columns), torch.randn(columns))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x.sum().item(),
        lambda x: x + torch.randn(3),
        lambda x: x.double().exp(),
        lambda x: x.long() // 2,
        torch.zeros(3).add_,
    ],
)
def test_what_it_cannot_replay_is_refused(function):
    with pytest.raises(UnsupportedError):
        Program(lambda x: x.copy_(function(x)), [torch.ones(3)])


@pytest.mark.slow
@pytest.mark.parametrize("likelihood", LIKELIHOODS)
@pytest.mark.parametrize("guide", TRAINED)
def test_every_guide_and_likelihood_trains_as_it_does_eagerly(
    quick_fit, line, monkeypatch, guide, likelihood
):
    monkeypatch.delattr(compiler, "trace")
    x, y = line(70)
    labels = {"categorical": np.digitize(y, [-1, 1]), "bernoulli": y > 0}
    labels |= dict.fromkeys(["poisson", "negative-binomial"], (y > 0) * 1.0 + (y > 1))
    labels |= dict.fromkeys(["log-normal", "heteroscedastic-log-normal"], np.exp(y))
    turn = (TRAINED.index(guide) + list(LIKELIHOODS).index(likelihood)) % 4
    options = {
        "guide": guide,
        "likelihood": likelihood,
        "activation": ["relu", "silu", "tanh", "erf"][turn],
        "gate": 2.0 if turn % 2 else None,
        "bins": 3 if turn == 1 else None,
        "ensemble": 1 + turn // 2,
        "lengthscale": "learned" if guide == "mean-field" else 2.0,
        "steps": 4,
    }
    fast, eager = (
        quick_fit(x, labels.get(likelihood, y), compile=flag, **options) for flag in (True, False)
    )
    assert (fast.records[0].mode, eager.records[0].mode) == ("compiled", "eager")
    np.testing.assert_allclose(fast.history, eager.history, rtol=2e-4)
    for first, second in zip(fast.members[-1], eager.members[-1], strict=True):
        torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=1e-3, atol=1e-3)


@pytest.mark.slow
def test_a_search_needs_no_other_compiler_and_says_when_it_waits(line, monkeypatch, capsys):
    monkeypatch.delattr(compiler, "trace")
    kernels.cache_clear()
    first, second = (mcd.fit(*line(40), steps=130, progress=True) for _ in range(2))
    assert capsys.readouterr().err.count("waiting for the compiler") == 1
    assert first.history.equals(second.history)


def test_a_network_of_the_users_is_replayed_on_request(quick_fit, line):
    net = nn.Sequential(nn.Linear(3, 5), nn.ReLU(inplace=True), nn.Linear(5, 1))
    fast, eager = (quick_fit(*line(), net=net, compile=flag) for flag in (True, False))
    assert fast.records[0].mode == "compiled"
    np.testing.assert_allclose(fast.history, eager.history, rtol=1e-3)
