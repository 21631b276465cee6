import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pyro_mcd as mcd

X = torch.randn(40, 2, generator=torch.Generator().manual_seed(0))
LABELS = np.digitize(X[:, 0], [-0.5, 0.5])
HOT, WORDS = np.eye(3)[LABELS], np.array(["ash", "elm", "oak"])[LABELS]
QUICK = {"hidden": (4,), "drop_rate": 0.1, "lengthscale": 1.0, "ensemble": 1, "steps": 3}
FORMS = [HOT, HOT.astype(int), HOT.astype(bool), pd.get_dummies(WORDS)]


@pytest.fixture(scope="module")
def plain():
    return mcd.fit(X, WORDS, **QUICK).predict(X, 5)


@pytest.mark.parametrize("y", FORMS)
def test_one_hot_labels_fit_and_score_as_plain_ones(plain, y, tmp_path):
    mcd.fit(X, y, **QUICK).save(tmp_path / "model")
    prediction = mcd.load(tmp_path / "model").predict(X, 5)
    np.testing.assert_allclose(prediction.probs, plain.probs)
    np.testing.assert_allclose(prediction.log_prob(y), np.log(plain.probs[HOT == 1]))


def test_dummies_are_matched_by_name(plain):
    posterior, expected = mcd.fit(X, pd.get_dummies(WORDS), **QUICK), plain.log_prob(WORDS)
    assert posterior.predict(X, 5).labels.tolist() == plain.labels.tolist()
    for rows in (LABELS >= 0, LABELS > 0, LABELS == 2):
        scores = posterior.predict(X[rows], 5).log_prob(pd.get_dummies(WORDS[rows]).iloc[:, ::-1])
        np.testing.assert_allclose(scores, expected[rows], 1e-5)
    with pytest.raises(ValueError, match=r"'fir'.* classes"):
        plain.log_prob(pd.get_dummies(WORDS).rename(columns={"oak": "fir"}))
    with pytest.raises(ValueError, match="bernoulli"):
        plain.log_prob(np.ones((40, 3)))


@pytest.mark.parametrize(
    "rows",
    [*((X, y) for y in FORMS), [DataLoader(TensorDataset(X, torch.tensor(HOT)), 9, shuffle=True)]],
)
def test_an_adopted_network_keeps_its_softmax(rows):
    net = nn.Sequential(nn.Dropout(1e-9), nn.Linear(2, 3))
    posterior = mcd.adopt(net, *rows, loss="cross-entropy", weight_decay=0.01)
    np.testing.assert_allclose(posterior.predict(X, 2).probs, net(X).softmax(1).detach(), 1e-4)


def test_so_does_one_for_images():
    images, labels = torch.randn(6, 2, 4, 5), torch.randint(3, (6, 4, 5))
    hot = nn.functional.one_hot(labels).movedim(-1, 1).float()
    net = nn.Sequential(nn.Dropout2d(1e-9), nn.Conv2d(2, 3, 1))
    posterior = mcd.adopt(net, images, hot, loss="cross-entropy", weight_decay=0.01)
    prediction, logs = posterior.predict(images, 2), net(images).log_softmax(1).detach()
    np.testing.assert_allclose(prediction.probs, logs.exp(), 1e-4)
    np.testing.assert_allclose(prediction.log_prob(hot), (logs * hot).sum((1, 2, 3)), 1e-4)
    fitted = mcd.fit(images, hot, net=net[1], drop_rate=0.1, lengthscale=1.0, steps=2)
    np.testing.assert_allclose(fitted.predict(images, 2).probs.sum(1), 1, 1e-5)


def test_several_labels_for_a_row_stay_apart():
    several, net = HOT.astype(bool), nn.Sequential(nn.Dropout(1e-9), nn.Linear(2, 3))
    assert mcd.fit(X, several, likelihood="bernoulli", **QUICK).settings.likelihood == "bernoulli"
    several[-1] = True
    assert mcd.fit(X, several, **QUICK).settings.likelihood == "bernoulli"
    loader = DataLoader(TensorDataset(X, torch.tensor(several)), 9)
    posterior = mcd.adopt(net, loader, loss="cross-entropy", weight_decay=0.01)
    np.testing.assert_allclose(posterior.predict(X, 2).probs, net(X).sigmoid().detach(), 1e-4)


@pytest.mark.parametrize(
    ("labels", "likelihood"),
    [(pd.Categorical(LABELS), None), (pd.Categorical(LABELS), "gaussian"), (LABELS > 0, None)],
)
def test_labels_beside_numbers_are_refused(labels, likelihood):
    y = pd.DataFrame({"height": X[:, 1].numpy(), "kind": labels})
    with pytest.raises(ValueError, match=r"labels in the columns \['kind'\]"):
        mcd.fit(X, y, likelihood=likelihood, **QUICK)


def test_one_hot_labels_are_compared_and_calibrated_as_plain_ones():
    def results(y):
        table = mcd.compare(X, y, ["dropout"], splits=2, draws=5, **QUICK).table
        sets = mcd.fit(X, y, **QUICK).conformal(X, y, 5).class_sets(X)
        return table[["log_density", "accuracy"]].to_numpy(), sets

    np.testing.assert_equal(results(pd.get_dummies(WORDS)), results(WORDS))


def test_a_files_code_for_a_gap_hides_no_target_from_elsewhere(tmp_path):
    pd.DataFrame(X.numpy(), columns=["a", "b"]).to_csv(tmp_path / "x.csv", index=False)
    x = mcd.read_table(tmp_path / "x.csv", missing=[0])
    assert mcd.fit(x, LABELS, likelihood="poisson", **QUICK).model.data_size == 40
