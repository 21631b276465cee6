"""The curvature in fits, predictions and files."""

import numpy as np
import pandas as pd
import pytest
import torch
from pyro.infer.autoguide import AutoNormal
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pyro_mcd as mcd
from pyro_mcd.curvature import jacobian, shifts
from pyro_mcd.curvature.structure import choose_structure
from pyro_mcd.methods.svi import method

EVIDENCE = {"curvature_prior": "evidence"}


def same(first, second, x, **tolerance):
    frames = (posterior.predict(x, 20).to_frame() for posterior in (first, second))
    pd.testing.assert_frame_equal(*frames, **tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "guide", "curved"),
    [
        ({}, "dropout", True),
        ({"curvature": False}, "dropout", False),
        ({"guide": "dropout"}, "dropout", False),
        ({"net": nn.Linear(3, 1)}, "dropout", False),
        ({"net": nn.Linear(3, 1), "curvature": True}, "dropout", True),
        ({"guide": "laplace"}, "map", True),
        ({"guide": "mean-field+curvature"}, "mean-field", True),
        ({"guide": AutoNormal, "curvature": "diagonal"}, AutoNormal, True),
    ],
)
def test_it_is_the_default_only_where_nothing_is_named(quick_fit, line, options, guide, curved):
    x, y = line(30)
    posterior = quick_fit(x, y, **options)
    assert (posterior.settings.guide, posterior.curvature is not None) == (guide, curved)
    same(posterior, mcd.fit(x, y, **vars(posterior.settings)), x)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"guide": "laplace", "curvature": False}, "contradicts"),
        ({"guide": "gp", "curvature": True}, "no meaning for the guide 'gp'"),
        ({"guide": "nuts+curvature"}, "guide must be one of"),
        ({"curvature": "kronecker"}, "'full', 'low-rank', 'diagonal'"),
        ({"guide": "dropout", "curvature_scale": 2}, "no meaning without curvature"),
        ({"curvature_prior": "flat"}, "'evidence', 'lengthscale'"),
        ({"curvature": "full", "hidden": (1500, 1500)}, "over the limit"),
    ],
)
def test_what_cannot_be_done_is_refused_before_training(line, monkeypatch, options, cause):
    monkeypatch.delattr(method, "choose")
    with pytest.raises(ValueError, match=cause):
        mcd.fit(*line(), **options)


@pytest.mark.parametrize(
    ("observations", "weights", "structure"),
    [
        (768, 21_000, "full"),
        (10**6, 768, "full"),
        (769, 769, "low-rank"),
        (300, 100_000, "low-rank"),
        (5000, 132_000, "diagonal"),
    ],
)
def test_the_structure_follows_the_documented_rule(observations, weights, structure):
    assert choose_structure(True, observations, weights) == structure


def test_it_covers_a_gap_that_dropout_alone_does_not(quick_fit):
    rng = np.random.default_rng(0)
    x = np.r_[rng.uniform(1, 3, 100) * rng.choice([-1, 1], 100), rng.uniform(-1, 1, 200)][:, None]
    y = np.sin(2 * x[:, 0]) + 0.1 * rng.normal(size=300)
    options = {"hidden": (32, 32), "activation": "silu", "drop_rate": (0, 0.001), "steps": 1000}
    pure = quick_fit(x[:100], y[:100], guide="dropout", **options)
    curved = pure.with_curvature(x[:100], y[:100], **EVIDENCE)

    def coverage(posterior):
        return np.mean(abs(posterior.predict(x[100:]).pit(y[100:]) - 0.5) < 0.45)

    assert pure.curvature is None
    assert coverage(pure) < 0.7 < 0.9 < coverage(curved)
    spread = curved.predict(x).epistemic_std
    assert spread[100:].mean() > 1.3 * spread[:100].mean()


@pytest.mark.parametrize("likelihood", ["gaussian", "student-t"])
def test_densities_and_intervals_are_those_of_the_draws(quick_fit, line, likelihood):
    x = 2 * line(4, seed=1)[0]
    posterior = quick_fit(*line(30), likelihood=likelihood, ensemble=2, steps=100)
    prediction = posterior.predict(x, draws=40_000)
    assert (prediction.epistemic_std > prediction.aleatoric_std / 2).all()
    samples, (lower, upper) = prediction.sample(), prediction.interval(0.8)
    np.testing.assert_allclose([(samples < lower).mean(0), (samples > upper).mean(0)], 0.1, 0.1)
    sampled = np.log(np.exp(prediction.log_likelihoods(upper)).mean(0))
    np.testing.assert_allclose(prediction.log_prob(upper), sampled, atol=0.05)


@pytest.mark.slow
def test_the_noise_is_tuned_with_it_in_place():
    """With a weight for every two rows, the curvature holds half of the held-out error."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2080, 30))
    y = x.sum(1) + rng.normal(size=2080)
    options = {"hidden": (), "lengthscale": 0.5, "likelihood": "gaussian"}
    pure, curved = (
        mcd.fit(x[:80], y[:80], guide=guide, learning_rate=0.05, **options)
        for guide in ("map", "laplace")
    )
    assert curved.settings.noise_scale < 0.9 * pure.settings.noise_scale

    def coverage(posterior):
        return np.mean(abs(posterior.predict(x[80:]).pit(y[80:]) - 0.5) < 0.45)

    assert 0.85 < coverage(curved) < 0.95 < coverage(pure.with_curvature(x[:80], y[:80]))


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "copies"), [(1, 1), (5, 1), (10, 30)])
def test_few_rows_give_wide_intervals(quick_fit, line, rows, copies):
    (x, y), (new, truth) = line(rows, seed=3), line(300, seed=1)
    x, y = x.repeat(copies, 0), y.repeat(copies)
    lower, upper = quick_fit(x, y, steps=400, **EVIDENCE).predict(new).interval(0.9)
    assert np.mean((lower < truth) & (truth < upper)) > 0.8
    assert rows == 1 or np.median(upper - lower) < 12 * y.std()


def test_classes_keep_their_confidence_and_gain_information_far_away(quick_fit, line):
    x, _ = line(200)
    labels = np.array(["low", "middle", "high"])[np.digitize(x[:, 0], [-0.5, 0.5])]
    pure = quick_fit(x, labels, guide="map", steps=400)
    curved = pure.with_curvature(x, labels, **EVIDENCE)
    loss = pure.predict(x).log_prob(labels).mean() - curved.predict(x).log_prob(labels).mean()
    assert 0 < loss < 0.05
    near, far = (curved.predict(x + np.array([0, d, d])).mutual_information.mean() for d in (0, 20))
    assert far > 3 * near > 0


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm = nn.Embedding(9, 4, padding_idx=0), nn.LSTM(4, 4, batch_first=True)
        self.attend = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
        self.out, self.unused = nn.Linear(4, 3), nn.Linear(2, 2)

    def forward(self, tokens, weights):
        states = self.attend(self.lstm(self.embed(tokens))[0])
        return self.out((states * weights[..., None]).sum(1))


def images():
    layers = nn.Conv2d(1, 3, 2), nn.BatchNorm2d(3), nn.ReLU(inplace=True), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(12, 3)), (torch.randn(12, 1, 3, 3),)


def tokens():
    return Tokens(), (torch.randint(9, (12, 5)), torch.rand(12, 5))


def table():
    return nn.Sequential(nn.Linear(3, 5), nn.GELU(), nn.Linear(5, 3)), (torch.randn(12, 3),)


@pytest.mark.filterwarnings("ignore::pyro_mcd.Notice")
@pytest.mark.parametrize("make", [images, tokens, table])
def test_the_shifts_of_any_network_are_its_derivatives(quick_fit, make):
    net, x = make()
    x, y = x if len(x) > 1 else x[0], np.arange(12) % 3
    posterior = quick_fit(x, y, net=net.double(), guide="laplace", steps=2, standardise=False)
    curvature, (member,) = posterior.curvature, posterior._fit.members
    at, step = member.jacobian(), 1e-6 * curvature.draw(range(1), 0, alone=True)[0]
    pieces = step.split([weight.numel() for weight in at.weights])
    with at.differentiating():
        ends = [
            member.model.run(
                [w + sign * p.view_as(w) for w, p in zip(at.weights, pieces, strict=True)],
                at.prepared(x),
            )
            for sign in (1, -1)
        ]
    found = shifts.Shifts(curvature, at, 2, 0).at(x)
    torch.testing.assert_close(found[0], (ends[0] - ends[1]) / 2e-6, rtol=1e-4, atol=1e-6)
    torch.testing.assert_close(found[1], -found[0])
    with torch.inference_mode():
        served = posterior.predict(x, 8).probs
    np.testing.assert_allclose(served, posterior.predict(x, 8).probs)


def test_a_loader_gives_the_curvature_of_its_rows(quick_fit, line):
    x, y = line()
    pure = quick_fit(x, y, guide="dropout")
    rows = TensorDataset(torch.tensor(x), torch.tensor(y))
    loader = DataLoader(rows, 32, shuffle=True, drop_last=True)
    same(pure.with_curvature(loader), pure.with_curvature(x, y), x, rtol=1e-4)
    with pytest.warns(mcd.Notice, match="had 100 rows, and its curvature is that of these 50"):
        pure.with_curvature(x[:50], y[:50])


def test_an_adopted_network_takes_it(line):
    x, y = line()
    net = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Dropout(0.01), nn.Linear(8, 1))
    pure = mcd.adopt(net, x, y, weight_decay=1e-4, tau=4.0)
    before, after = (p.predict(9 * x).epistemic_std for p in (pure, pure.with_curvature(x, y)))
    assert (after > 2 * before).all()


@pytest.mark.parametrize("structure", ["full", "low-rank", "diagonal"])
def test_it_is_saved_and_trained_further(quick_fit, line, tmp_path, structure):
    x, y = line()
    posterior = quick_fit(x, y, ensemble=2, curvature=structure)
    posterior.save(tmp_path / "model")
    loaded = mcd.load(tmp_path / "model")
    same(posterior, loaded, x, check_exact=True)
    more = loaded.train_further(*line(1000), steps=2)
    assert more.settings.curvature == more.curvature.structure == structure
    assert more.predict(x).epistemic_std.mean() < loaded.predict(x).epistemic_std.mean()


def test_a_file_does_not_grow_with_the_rows(quick_fit, line, tmp_path):
    shapes = []
    for rows in (100, 3000):
        quick_fit(*line(rows), hidden=(3,), activation="tanh").save(tmp_path / "model")
        shapes.append({name: t.shape for name, t in load_file(tmp_path / "model").items()})
    assert shapes[0] == shapes[1]


def test_a_loaded_fit_knows_whether_its_lengthscale_was_the_users(line, tmp_path, fixed):
    x, y = line(30)
    for lengthscale, prior in [(2.0, "lengthscale"), (None, "evidence")]:
        mcd.fit(x, y, guide="dropout", **fixed | {"lengthscale": lengthscale}).save(tmp_path / "m")
        assert mcd.load(tmp_path / "m").with_curvature(x, y).settings.curvature_prior == prior


def test_no_tensor_grows_with_the_rows(quick_fit, line, monkeypatch):
    monkeypatch.setattr(jacobian, "GRADIENT_BUDGET", 8100)
    monkeypatch.setattr("pyro_mcd.models.batch.SHUFFLED_NUMBERS", 900)
    sizes, backward = [], jacobian.Jacobian.backward

    def noting(self, x, vectors, group=1):
        sizes.append(len(x))
        return backward(self, x, vectors, group)

    monkeypatch.setattr(jacobian.Jacobian, "backward", noting)
    quick_fit(*line(3000))
    assert (sum(sizes), max(sizes)) == (3000, 100)


def test_an_interrupt_while_it_is_worked_out_keeps_the_fit(quick_fit, line, monkeypatch, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    x, y = line()
    monkeypatch.setattr(method, "curve", interrupt)
    with pytest.warns(mcd.Notice, match="Interrupted"):
        quick_fit(x, y).save(tmp_path / "model")
    same(mcd.load(tmp_path / "model"), quick_fit(x, y, guide="dropout"), x)


def test_compare_keeps_the_pure_guide_beside_it(line, fixed):
    x, y = line(60)
    names = ["dropout", "dropout+curvature", "laplace"]
    both = mcd.compare(x, y, names, splits=2, curvature_prior=3.0, **fixed)
    alone = mcd.compare(x, y, ["dropout"], splits=2, **fixed)
    assert both.table.log_density["dropout"] == alone.table.log_density["dropout"]
    priors = [getattr(both.posteriors[n][0].curvature, "prior_precision", None) for n in names]
    assert priors == [None, 3.0, 3.0]


def test_the_estimators_have_it_unless_a_guide_is_named(line):
    x, y = line()
    plain, pure = (mcd.MCDRegressor(steps=20, guide=g).fit(x, y) for g in (None, "dropout"))
    assert plain.posterior_.settings.curvature_prior == "evidence"
    assert (plain.predict(9 * x, True)[1] > pure.predict(9 * x, True)[1]).all()
