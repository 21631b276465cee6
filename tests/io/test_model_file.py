import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from pyro.infer.autoguide import AutoLowRankMultivariateNormal, AutoNormal
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import pyro_mcd as mcd
from pyro_mcd.methods.sampling.potentials import NetworkPotential


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def check_round_trip(posterior, x, path, **own):
    posterior.save(path)
    loaded = mcd.load(path, **own)
    for predict in ("predict", "predict_prior"):
        ours, theirs = (getattr(p, predict)(x, 20, seed=3) for p in (posterior, loaded))
        pd.testing.assert_frame_equal(ours.to_frame(), theirs.to_frame(), check_exact=True)
    assert repr(loaded) == repr(posterior)
    pd.testing.assert_frame_equal(loaded.history, posterior.history)
    pd.testing.assert_frame_equal(loaded.summary(), posterior.summary())
    loaded.save(path)
    np.testing.assert_array_equal(mcd.load(path, **own).predict_prior(x, 20, 3).mean, ours.mean)
    return loaded


def convolutional(activation=nn.ReLU):
    layers = nn.Conv1d(2, 4, 2, groups=2), nn.BatchNorm1d(4), activation(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(8, 1))


@pytest.mark.filterwarnings("ignore:The guide's drop rates collapsed")
@pytest.mark.parametrize(
    "options",
    [
        {"ensemble": 2, "gate": 2.0, "noise_scale": 1.5, "drop_rate": (0.0, 0.2)},
        {"guide": "mean-field", "lengthscale": "learned", "likelihood": "heteroscedastic-t"},
        {"guide": "concrete-dropout", "likelihood": mcd.Gaussian(tau=2.0)},
        {"guide": "mixture", "likelihood": mcd.StudentT(df=4), "layers": "last"},
        {"guide": "map", "standardise": False, "lengthscale": {"net.0.weight": 3.0}},
    ],
)
def test_every_guide_comes_back_whole(quick_fit, orchard, path, options):
    check_round_trip(quick_fit(orchard(), "crop", **options), orchard(seed=1), path)


@pytest.mark.filterwarnings("ignore:NUTS has not converged")
@pytest.mark.parametrize(
    "options", [{"guide": "gp"}, {"guide": "nuts", "samples": 4, "tree_depth": 2}]
)
def test_the_references_come_back_whole(orchard, path, monkeypatch, options):
    monkeypatch.setitem(NetworkPotential.START, "steps", 5)
    posterior = mcd.fit(orchard(), "crop", **options)
    assert check_round_trip(posterior, orchard(), path).convergence == posterior.convergence


@pytest.mark.parametrize(
    ("labels", "likelihood"),
    [
        (["é", "=1"], "categorical"),
        ([False, True], "bernoulli"),
        ([3, 7], "categorical"),
        ([3, 7], "poisson"),
        (pd.Categorical(["b", "a"], ["b", "a"]), "categorical"),
        (pd.to_datetime(["2020-01-01", "2021-01-01"]).astype("category"), "categorical"),
        (pd.cut([1, 5], 2), "categorical"),
    ],
)
def test_labels_keep_their_type(quick_fit, line, path, labels, likelihood):
    x, y = line()
    y = pd.Series(labels).iloc[(y > 0).astype(int)].reset_index(drop=True)
    loaded = check_round_trip(quick_fit(x, y, likelihood=likelihood), x, path)
    assert np.isfinite(loaded.predict(x).log_prob(y)).all()


@pytest.mark.slow
def test_the_search_is_kept(line, path):
    posterior = mcd.fit(*line(), hidden=(4,), steps=5, likelihood="gaussian", compile=False)
    loaded = check_round_trip(posterior, line()[0], path)
    pd.testing.assert_frame_equal(loaded.tuning.table, posterior.tuning.table)


def test_a_users_network_takes_its_weights_from_the_file(quick_fit, path):
    x, y = torch.randn(30, 2, 3), torch.randn(30)
    net = convolutional()
    check_round_trip(quick_fit(x, y, net=net), x, path, net=convolutional())
    for given, cause in [
        (None, r"load\(path, net=\.\.\.\)"),
        (nn.Sequential(nn.Linear(3, 1)), "'0.weight' is of shape"),
        (convolutional(nn.Tanh), "computes something else"),
    ]:
        with pytest.raises(ValueError, match=cause):
            mcd.load(path, net=given)


def test_tokens_in_a_dict_and_an_adopted_network(quick_fit, path):
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.drop, self.out = (
                nn.Embedding(9, 4, 0),
                nn.Dropout(0.2),
                nn.Linear(4, 1),
            )

        def forward(self, tokens, weight):
            return self.out(self.drop(self.words(tokens).mean(1))) * weight

    x, y = {"tokens": torch.randint(9, (30, 5)), "weight": torch.rand(30, 1)}, torch.randn(30)
    with pytest.warns(mcd.Notice, match="own dropout"):
        fitted = quick_fit(x, y, net=Reader())
    for posterior in (fitted, mcd.adopt(Reader(), x, y, weight_decay=1e-3, tau=1.0)):
        check_round_trip(posterior, x, path, net=Reader())


@pytest.mark.parametrize("guide", [AutoNormal, AutoLowRankMultivariateNormal])
def test_pyros_own_guides(quick_fit, line, path, guide):
    check_round_trip(quick_fit(*line(), guide=guide), line()[0], path, guide=guide)
    with pytest.raises(ValueError, match=r"guide=\.\.\."):
        mcd.load(path)


def test_a_users_likelihood(quick_fit, line, path):
    class Wider(mcd.Gaussian):
        pass

    check_round_trip(quick_fit(*line(), likelihood=Wider()), line()[0], path, likelihood=Wider())
    with pytest.raises(ValueError, match=r"likelihood=\.\.\."):
        mcd.load(path)


@pytest.mark.slow
def test_a_new_process_predicts_the_same(quick_fit, line, path):
    posterior = quick_fit(*line())
    posterior.save(path)
    code = "import sys, pyro_mcd as m; print(m.load(sys.argv[1]).predict([[1, 2, 3]]).std[0])"
    output = subprocess.check_output([sys.executable, "-c", code, path])
    assert float(output) == posterior.predict([[1, 2, 3]]).std[0]


@pytest.mark.cuda
@pytest.mark.parametrize(("first", "second"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_another_device_predicts_the_same(quick_fit, line, path, first, second):
    x, y = line()
    posterior = quick_fit(x, y, device=first)
    posterior.save(path)
    moved = mcd.load(path, device=second).predict(x)
    np.testing.assert_allclose(moved.mean_draws(), posterior.predict(x).mean_draws(), atol=1e-4)


def rewrite(path, **changes):
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    save_file({k: v.clone() for k, v in load_file(path).items()}, path, metadata | changes)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda p: p.write_bytes(p.read_bytes()[:-9]), "truncated"),
        (lambda p: p.write_bytes(b""), "truncated"),
        (lambda p: p.write_bytes(p.read_bytes()[:-4] + b"flip"), "damaged"),
        (lambda p: p.write_bytes(pickle.dumps(Trap(p.with_name("ran")))), "not a pyro_mcd model"),
        (lambda p: save_file({"w": torch.ones(1)}, p), "another program"),
        (lambda p: rewrite(p, format_version="99"), "newer than this release"),
        (lambda p: rewrite(p, format="pyro_mcd checkpoint"), "checkpoint, not a model"),
    ],
)
def test_a_bad_file_gets_a_clear_error(quick_fit, line, path, spoil, cause):
    quick_fit(*line()).save(path)
    spoil(path)
    with pytest.raises(ValueError, match=cause):
        mcd.load(path)
    assert not path.with_name("ran").exists()


def test_a_failed_write_leaves_the_old_file(quick_fit, line, path, monkeypatch):
    def full_disk(_):
        raise OSError("no space left")

    path.write_text("old")
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        quick_fit(*line()).save(path)
    assert [file.read_text() for file in path.parent.iterdir()] == ["old"]
