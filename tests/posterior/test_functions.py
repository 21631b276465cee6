import copy
import warnings

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats
from torch import nn

import pyro_mcd as mcd

RNG = np.random.default_rng(0)
X = RNG.normal(size=(40, 2)) * [1, 10] + [0, 50]
Y = 100 + 5 * np.sin(X[:, 0]) + 0.2 * X[:, 1] + 0.3 * RNG.normal(size=40)
NEW = torch.tensor([[0.0, 50], [1, 45], [-4, 90], [0.5, 55], [3, 20]], dtype=torch.float64)


def model(x, y=None):
    w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
    with pyro.plate("data", x.shape[0]):
        pyro.sample("y", dist.Normal(100 + x @ w, 3.0), obs=y)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 6), nn.Tanh(), nn.Linear(6, 1))


CASES = {
    "members with curvature": (Y, {"ensemble": 2, "activation": "silu", "gate": 1.0}),
    "heteroscedastic": (Y, {"likelihood": "heteroscedastic", "activation": "tanh"}),
    "two outputs": (np.c_[Y, -Y], {"guide": "mean-field"}),
    "counts": (Y.round(), {"likelihood": "poisson", "activation": "erf"}),
    "own network": (Y, {"net": network(), "curvature": True, "standardise": True}),
    "gp": (np.c_[Y, -Y], None),
    "model": (Y, None),
}


@pytest.fixture(scope="module", params=CASES)
def posterior(request, quick_fit):
    y, options = CASES[request.param]
    if request.param == "model":
        with warnings.catch_warnings(action="ignore", category=mcd.Notice):
            return mcd.fit(X, y, model=model, steps=20)
    return mcd.fit(X, y, guide="gp") if options is None else quick_fit(X, y, **options)


def test_its_moments_are_the_predictions(posterior):
    draws, prediction = posterior.sample_functions(600)(NEW).numpy(), posterior.predict(NEW, 600)
    assert draws.shape == (600, *prediction.mean.shape)
    exact = posterior.settings.guide != "gp"
    error = (draws.mean(0) - prediction.mean) / prediction.epistemic_std
    assert error == pytest.approx(0, abs=0.01 if exact else 0.15)
    assert draws.std(0) == pytest.approx(prediction.epistemic_std, rel=0.01 if exact else 0.15)


def test_a_draw_is_one_differentiable_function(posterior):
    functions = posterior.sample_functions(3, seed=1)
    whole = functions(NEW)
    torch.testing.assert_close(functions.train()(NEW[[3, 3]])[:, 1], whole[:, 3], rtol=1e-6, atol=0)
    assert torch.equal(copy.deepcopy(functions)(NEW), whole)
    assert not torch.equal(posterior.sample_functions(3, seed=2)(NEW), whole)
    assert functions(NEW.float()).dtype == torch.float32
    x, step = NEW.clone().requires_grad_(), torch.tensor([0.01, 0.0])
    functions(x)[0].reshape(5, -1)[:, 0].sum().backward()
    slopes = (functions(NEW + step) - functions(NEW - step))[0].reshape(5, -1)[:, 0] / 0.02
    torch.testing.assert_close(x.grad[:, 0], slopes, rtol=0.05, atol=0.02)
    with pytest.raises(ValueError, match=r"shape \(rows, 2\)"):
        functions(NEW[:, :1])


def test_the_noise_completes_the_predictions_spread(posterior):
    means, noise = posterior.sample_functions(5, noise=True)(NEW)
    assert torch.equal(means, posterior.sample_functions(5)(NEW))
    expected = posterior.predict(NEW, 5).aleatoric_std
    np.testing.assert_allclose(noise.square().mean(0).sqrt(), expected, rtol=1e-4)


def test_a_relus_curvature_is_the_predictions(quick_fit):
    posterior = quick_fit(X, Y, hidden=(4, 4))
    draws = posterior.predict(NEW, 6).mean_draws()
    np.testing.assert_allclose(posterior.sample_functions(6)(NEW), draws, rtol=1e-5)


def test_classes_have_logits(quick_fit):
    posterior = quick_fit(X, np.array(["a", "b", "c"])[np.digitize(Y, [108, 112])], ensemble=2)
    probs = posterior.sample_functions(21, seed=1)(NEW).softmax(-1).mean(0)
    np.testing.assert_allclose(probs, posterior.predict(NEW, 21, seed=1).probs, atol=1e-5)
    with pytest.raises(ValueError, match="numeric targets"):
        posterior.sample_functions(2, noise=True)


def test_tokens_get_answers_in_the_fits_precision(quick_fit):
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.read = nn.Embedding(5, 2), nn.LSTM(2, 1, batch_first=True)

        def forward(self, x):
            return self.read(self.embed(x))[0][:, -1]

    tokens = np.random.default_rng(1).integers(5, size=(40, 2))
    for dtype in (torch.float32, torch.float64):
        posterior = quick_fit(tokens, X[:, 0], net=Reader().to(dtype), curvature=True, steps=2)
        found = posterior.sample_functions(2)(posterior.encode(tokens[:3]))
        assert found.dtype == dtype
        np.testing.assert_allclose(found, posterior.predict(tokens[:3], 2).mean_draws(), atol=1e-4)


def test_a_lone_draw_comes_from_any_member(quick_fit):
    posterior = quick_fit(X, Y, guide="map", ensemble=2)
    values = {round(posterior.sample_functions(1, seed)(NEW)[0, 2].item(), 4) for seed in range(12)}
    assert len(values) == 2


def test_the_functions_interval_leaves_out_the_noise(quick_fit):
    prediction = quick_fit(X, Y, guide="laplace", hidden=()).predict(NEW, 4000)
    exact = stats.norm(prediction.mean, prediction.epistemic_std).interval(0.8)
    error = (np.array(prediction.interval(0.8, noise=False)) - exact) / prediction.epistemic_std
    assert error == pytest.approx(0, abs=0.08)


def test_training_on_the_new_rows_alone_is_noticed(quick_fit):
    with pytest.warns(mcd.Notice, match="forgets them"):
        quick_fit(X, Y, guide="dropout").train_further(X[:3], Y[:3], steps=1)


@pytest.mark.slow
@pytest.mark.parametrize("outputs", [1, 2])
def test_botorch_finds_a_maximum_with_no_warning(quick_fit, outputs):
    from botorch import acquisition
    from botorch.acquisition.objective import LinearMCObjective
    from botorch.optim import optimize_acqf

    x = np.random.default_rng(0).random((40, 2))
    y = -((x - [0.3, 0.6]) ** 2).sum(1)
    y = y if outputs == 1 else np.c_[y, 2 * y]
    posterior = quick_fit(x, y, steps=600, activation="silu", drop_rate=(0.0, 0.001))
    model, spread = posterior.to_botorch(), posterior.predict(x, 128).epistemic_std
    found = model.posterior(torch.tensor(x)).variance.sqrt()
    np.testing.assert_allclose(found, spread.reshape(40, -1), rtol=1e-3)
    objective = LinearMCObjective(torch.ones(outputs).double() / (2 * outputs - 1))
    bounds, rows = torch.tensor([[0.0, 0], [1, 1]]).double(), torch.tensor(x)
    assert model.posterior(rows.view(5, 2, 4, 2)).mean.shape == (5, 2, 4, outputs)
    with warnings.catch_warnings(action="error"):
        for function, q in [
            (acquisition.qSimpleRegret(model, objective=objective), 1),
            (acquisition.qLogExpectedImprovement(model, -0.01, objective=objective), 2),
            (acquisition.qLogNoisyExpectedImprovement(model, rows, objective=objective), 2),
            (acquisition.qUpperConfidenceBound(model, 0.1, objective=objective), 1),
        ]:
            best, _ = optimize_acqf(function, bounds, q, num_restarts=3, raw_samples=32)
            assert (best - torch.tensor([0.3, 0.6])).norm(dim=1).min() < 0.15
    with pytest.raises(NotImplementedError, match="knowledge gradient"):
        acquisition.qKnowledgeGradient(model, 2, objective=objective)(rows[None, :3])
