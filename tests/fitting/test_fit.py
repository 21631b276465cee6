import copy
import pickle
import random

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoDelta, AutoNormal, AutoNormalMessenger
from pyro.optim import Adam
from torch import nn

import pyro_mcd as mcd


@pytest.mark.parametrize("guide", ["dropout", "mean-field"])
def test_intervals_cover_known_noise(quick_fit, line, guide):
    (x, y), (x_new, y_new) = line(1000), line(2000, seed=1)
    rate = {"drop_rate": 0.002} if guide == "dropout" else {}
    prediction = quick_fit(x, y, guide=guide, steps=450, **rate).predict(x_new, draws=100)
    lower, upper = prediction.interval(0.9)
    assert np.mean((lower < y_new) & (y_new < upper)) == pytest.approx(0.9, abs=0.03)
    assert prediction.aleatoric_std.mean() == pytest.approx(0.5, abs=0.06)


@pytest.mark.parametrize("name", ["gaussian", "heteroscedastic", "student-t", "fixed"])
def test_results_follow_the_users_units(quick_fit, line, name):
    x, y = line()
    results = []
    for unit, offset in [(1, 0), (1000, 1e9)]:
        likelihood = mcd.Gaussian(tau=4 / unit**2) if name == "fixed" else name
        fitted = quick_fit(x * unit + offset, y * unit + offset, likelihood=likelihood)
        prediction = fitted.predict(x * unit + offset, draws=20)
        log_prob = prediction.log_prob(y * unit + offset) + np.log(unit)
        training = fitted.history.log_likelihood.to_numpy() / 100 + np.log(unit)
        results.append([*((np.array(prediction.interval()) - offset) / unit), log_prob, training])
        if name == "fixed":
            np.testing.assert_allclose(prediction.aleatoric_std, 0.5 * unit)
    torch.testing.assert_close(*results, atol=1e-3, rtol=0)


@pytest.mark.slow
def test_heteroscedastic_noise_and_counts_are_learned(quick_fit):
    rng = np.random.default_rng(0)
    x, ends = rng.uniform(-1, 1, 1000), np.array([-0.8, 0.8])
    options = {"steps": 400, "drop_rate": 0.0}
    noisy = quick_fit(x, np.exp(x) * rng.normal(size=1000), likelihood="heteroscedastic", **options)
    np.testing.assert_allclose(noisy.predict(ends).aleatoric_std, np.exp(ends), rtol=0.2)
    counts = quick_fit(x, rng.poisson(500 * np.exp(x)), likelihood="poisson", **options)
    np.testing.assert_allclose(counts.predict(ends).mean, 500 * np.exp(ends), rtol=0.03)


@pytest.mark.parametrize("shape", [(), (1,), (3,)])
@pytest.mark.parametrize("name", ["gaussian", "heteroscedastic-t", "poisson", "bernoulli"])
def test_results_are_shaped_like_the_targets(quick_fit, line, name, shape):
    x, y = line(20)[0], np.random.default_rng(0).integers(2, size=(20, *shape))
    fitted = quick_fit(x, y, likelihood=name, steps=2)
    for rows, draws in [(1, 1), (1, 3), (3, 1)]:
        prediction = fitted.predict(x[:rows], draws=draws)
        results = [prediction.mean, prediction.std, prediction.epistemic_std]
        results += [prediction.labels] if name == "bernoulli" else prediction.interval()
        assert {result.shape for result in results} == {(rows, *shape)}
        assert prediction.log_prob(y[:rows]).shape == (rows,)
        assert prediction.sample().shape == (draws, rows, *shape)


def test_every_container_gives_the_same_fit(quick_fit, line):
    x, y = line()
    expected = quick_fit(x, y).predict(x).mean
    for xs, ys in [
        (x, y[:, None]),
        (torch.tensor(x), torch.tensor(y)),
        (x.tolist(), y.tolist()),
        (pd.DataFrame(x).astype("Float64"), pd.Series(y)),
    ]:
        np.testing.assert_allclose(quick_fit(xs, ys).predict(xs).mean.ravel(), expected, atol=1e-5)


def test_columns_are_matched_by_name(quick_fit, line):
    x, y = line()
    table = pd.DataFrame(x, columns=["a", "b", "c"])
    fitted = quick_fit(table, y)
    reordered = table[["c", "a", "b"]].assign(note="unused")
    np.testing.assert_array_equal(fitted.predict(reordered).mean, fitted.predict(x).mean)
    with pytest.raises(ValueError, match=r"lacks the columns \['b'\]"):
        fitted.predict(table.rename(columns={"b": "d"}))


@pytest.mark.parametrize("likelihood", ["categorical", "bernoulli"])
@pytest.mark.parametrize(
    ("convert", "classes"),
    [
        (lambda high: high, [False, True]),
        (lambda high: np.where(high, "above", "below"), ["above", "below"]),
        (lambda high: pd.Categorical(np.where(high, 3, 7), [7, 5, 3]), [7, 3]),
    ],
)
def test_probabilities_are_ordered_as_the_classes(quick_fit, line, likelihood, convert, classes):
    x, y = line()
    labels = convert(y > 0)
    fitted = quick_fit(x, labels, likelihood=likelihood, steps=60)
    prediction = fitted.predict(x)
    assert fitted.classes.tolist() == classes
    assert np.mean(prediction.labels == np.asarray(labels)) > 0.85
    chosen = prediction.probs[np.arange(100), [classes.index(label) for label in labels]]
    np.testing.assert_allclose(prediction.log_prob(labels), np.log(chosen))


@pytest.mark.parametrize(
    ("values", "classifies"), [([0, 1, 2], True), ([-1, 1], True), ([3, 4, 5], False)]
)
def test_the_rule_for_integers_is_announced(quick_fit, line, values, classifies):
    with pytest.warns(mcd.Notice, match="as classes" if classifies else "a regression"):
        fitted = quick_fit(line(30)[0], np.resize(values, 30), steps=2)
    assert (fitted.classes is not None) == classifies


def test_constant_columns_simply_work(quick_fit, line):
    x, y = line()
    columns = np.zeros(100), np.full(100, 1e5), np.resize([0.3, 0.1 + 0.2], 100)
    means = [quick_fit(np.c_[x, c], y).predict(np.c_[x, 1.01 * c]).mean for c in columns]
    np.testing.assert_array_equal(means, [means[0]] * 3)
    with pytest.warns(mcd.Notice, match="y has only one value, so"):
        constant = quick_fit(x, np.full(100, 1e-6), steps=150).predict(x)
    with pytest.warns(mcd.Notice, match="only one value in column 1,"):
        quick_fit(x, np.c_[y, np.ones(100)], steps=2)
    np.testing.assert_allclose(constant.interval(), 1e-6, rtol=0.5)


def with_value(array, value):
    array = array.astype(type(value) if isinstance(value, float) else object)
    array[7] = value
    return array


X, Y = np.random.default_rng(0).normal(size=(20, 3)), np.linspace(0, 1, 20)


@pytest.mark.parametrize(
    ("x", "y", "options", "cause"),
    [
        (with_value(X, np.nan), Y, {}, "x has a missing or non-finite.*row 7, column 0"),
        (X, with_value(Y, np.inf), {}, "y has a missing or non-finite.*row 7"),
        (with_value(X, "n/a"), Y, {}, "non-numeric value at row 7"),
        (X, with_value(Y, "n/a"), {}, "non-numeric value at row 7"),
        (X, np.c_[Y, Y * np.nan], {}, "missing in every row of the column 1"),
        (X, Y[:-1], {}, "x has 20 rows and y has 19"),
        (pd.DataFrame(X), pd.Series(Y)[::-1], {}, "different orders"),
        (X[:0], Y[:0], {}, "x is empty"),
        (X, Y, {"drop_rate": 1.0}, r"drop_rate.*\[0, 1\)"),
        (X, Y, {"drop_rate": (0.1, -0.1)}, r"drop_rate.*\[0, 1\)"),
        (X, Y, {"drop_rate": 0.1, "guide": "mean-field"}, "no meaning"),
        (X, Y, {"guide": "droput"}, "guide must be one of 'dropout'"),
        (X, Y, {"steps": 0}, "steps must be"),
        (X, Y, {"lengthscale": -1}, "lengthscale must be"),
        (X, Y, {"net": nn.Linear(4, 1)}, "input width"),
        (X, Y, {"net": nn.Linear(3, 2)}, "has 2 output.*needs 1"),
        (X, Y, {"likelihood": "poisson"}, "whole, non-negative counts"),
        (X, Y, {"likelihood": "categorical"}, "fractional"),
        (np.ones((30, 1)), np.linspace(0, 1, 30).astype(str), {}, "stored as text"),
        (X, Y > 2, {}, "only one class"),
    ],
)
def test_bad_input_names_its_cause(quick_fit, x, y, options, cause):
    with pytest.raises(ValueError, match=cause):
        quick_fit(x, y, **options)


def test_bad_prediction_input_names_its_cause(quick_fit):
    fitted = quick_fit(X, Y, steps=2)
    with pytest.raises(ValueError, match="2 columns, but the model was fitted on 3"):
        fitted.predict(X[:, :2])
    with pytest.raises(ValueError, match="y has 19 rows"):
        fitted.predict(X).log_prob(Y[1:])
    with pytest.raises(ValueError, match="far outside"):
        fitted.predict(X * 1e300).interval()
    with pytest.raises(ValueError, match="between 0 and 1"):
        fitted.predict(X).interval(90)


def test_pandas_objects_that_do_not_line_up_are_refused(quick_fit):
    x, y = pd.DataFrame(X, columns=["a", "b", "c"]), pd.Series(Y)
    fitted = quick_fit(x.a, y, steps=2)
    with pytest.raises(ValueError, match="different orders"):
        fitted.predict(x.a).log_prob(y[::-1])
    with pytest.raises(ValueError, match="lacks the columns"):
        fitted.predict(x.b)


def test_divergence_stops_with_its_likely_cause(quick_fit):
    with pytest.raises(mcd.DivergenceError, match=r"not finite at step \d+.*learning rate"):
        quick_fit(X, Y, learning_rate=1e20, steps=100_000, compile=False)


class Interrupting(nn.Linear):
    calls_left = None

    def forward(self, x):
        Interrupting.calls_left -= 1
        if Interrupting.calls_left == 0:
            raise KeyboardInterrupt
        return super().forward(x)


def test_an_interrupt_returns_what_has_been_trained(quick_fit, line):
    Interrupting.calls_left = 150
    x, y = line()
    with pytest.warns(mcd.Notice, match=r"Interrupted after 1[1-4]\d steps"):
        fitted = quick_fit(x, y, net=Interrupting(3, 1), steps=100_000)
    assert fitted.interrupted
    assert np.corrcoef(fitted.predict(x).mean, y)[0, 1] > 0.9


def test_progress_is_shown_on_request_but_not_in_logs(quick_fit, capsys):
    quick_fit(X, Y)
    assert capsys.readouterr().err == ""
    quick_fit(X, Y, progress=True)
    assert "0/20" in capsys.readouterr().err


@pytest.mark.parametrize(
    "guide", ["dropout", "mean-field", AutoNormal, AutoNormalMessenger, AutoDelta]
)
def test_no_global_state_is_touched_and_fits_do_not_mix(quick_fit, guide):
    def global_state():
        return (
            torch.get_rng_state().tolist(),
            np.random.get_state()[1].tolist(),
            random.getstate(),
            torch.get_num_threads(),
            list(pyro.get_param_store()),
            pyro.infer.is_validation_enabled(),
            (torch.tensor(1e-30) * 1e-10).item(),
        )

    pyro.param("mine", torch.zeros(1))
    torch.set_num_threads(2)
    before = global_state()
    first = quick_fit(X, Y, guide=guide, steps=3)
    expected = first.predict(X, draws=5).sample()
    quick_fit(X, -Y, guide=guide, steps=3)
    quick_fit(X, Y, guide=guide, steps=3, hidden=(20,))
    again = quick_fit(X, Y, guide=guide, steps=3)
    for fitted in (first, again):
        np.testing.assert_array_equal(fitted.predict(X, draws=5).sample(), expected)
    assert global_state() == before
    torch.set_num_threads(1)


@pytest.mark.parametrize("guide", ["dropout", AutoNormal])
def test_the_fitted_pyro_objects_copy_and_work_in_the_users_units(quick_fit, line, guide):
    x, y = line()
    x, y = torch.tensor(50 * x + 9).float(), torch.tensor(100 * y + 1000).float()
    fitted = quick_fit(x, y, guide=guide, steps=40)
    expected = fitted.predict(x, draws=200)
    for other in (copy.deepcopy(fitted), pickle.loads(pickle.dumps(fitted))):
        np.testing.assert_array_equal(other.predict(x, draws=200).mean, expected.mean)
    stock = Predictive(fitted.model, guide=fitted.guide, num_samples=200, parallel=True)(x)["y"]
    assert (np.abs(stock.mean(0)[:, 0].numpy() - expected.mean) < 0.4 * expected.std).all()
    SVI(fitted.model, fitted.guide, Adam({"lr": 0.1}), Trace_ELBO()).step(x, y)
    assert not np.allclose(fitted.predict(x, draws=200).mean, expected.mean)


def test_the_users_network_and_the_models_modes_are_left_alone(quick_fit, line):
    net = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
    x, y = line()
    original = copy.deepcopy(net.state_dict())
    fitted = quick_fit(x, y, net=net, ensemble=2)
    torch.testing.assert_close(net.state_dict(), original)
    assert all(parameter.requires_grad for parameter in net.parameters())
    first, second = (model.net[2].running_mean for model, _ in fitted.members)
    assert first.abs().min() > 0
    assert not torch.equal(first, second)

    expected, state = fitted.predict(x).mean_draws(), copy.deepcopy(fitted.model.state_dict())
    assert expected.std(0).min() > 0
    fitted.model.train()
    with pytest.raises(ValueError, match="far outside"):
        fitted.predict(np.abs(x) * 1e300).interval()
    np.testing.assert_array_equal(fitted.predict(x).mean_draws(), expected)
    assert all(module.training for module in fitted.model.modules())
    torch.testing.assert_close(fitted.model.state_dict(), state)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_fit_works_where_gradients_are_switched_off(quick_fit, context):
    with context():
        inside = quick_fit(X, Y).predict(X).mean
    np.testing.assert_array_equal(inside, quick_fit(X, Y).predict(X).mean)


@pytest.mark.parametrize("likelihood", ["gaussian", "heteroscedastic", "poisson"])
def test_a_fitted_network_returns_the_users_units(quick_fit, line, likelihood):
    rows, y = line(240)
    posterior = quick_fit(rows, np.round(100 + 2 * y), likelihood=likelihood)
    x = posterior.encode(rows)
    replay = poutine.replay(posterior.model, poutine.trace(posterior.guide).get_trace(x))
    with pytest.warns(mcd.Notice, match="they lack the curvature"):
        nodes = poutine.trace(replay).get_trace(x).nodes
    output, mean = nodes["_RETURN"]["value"][:, :1], nodes["y"]["fn"].mean
    torch.testing.assert_close(output.exp() if likelihood == "poisson" else output, mean)
    assert mean.mean().item() == pytest.approx(100, abs=10)


@pytest.mark.parametrize("likelihood", ["gaussian", "mixture-density", "poisson", "categorical"])
@pytest.mark.filterwarnings("ignore:The likelihood")
def test_torchs_default_precision_changes_no_fit(quick_fit, request, tmp_path, likelihood):
    y = Y if likelihood in ("gaussian", "mixture-density") else (Y > 0.5) * 1
    expected = quick_fit(X, y, likelihood=likelihood, gate=1.0, bins=2).predict(X, 8)
    request.getfixturevalue("float64")
    posterior = quick_fit(X, y, likelihood=likelihood, gate=1.0, bins=2, compile=True)
    assert posterior.records[0].mode == "compiled"
    posterior.save(tmp_path / "model")
    found = mcd.load(tmp_path / "model").predict(X, 8)
    np.testing.assert_allclose(found.mean, expected.mean, atol=1e-3)
