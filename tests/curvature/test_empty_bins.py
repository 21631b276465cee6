"""A closed gate does not hide a stretch of an input that has no rows."""

import numpy as np
import pytest
import torch

import pyro_mcd as mcd
from pyro_mcd.curvature import empty_bins
from pyro_mcd.models.mlp import Bins

RNG = np.random.default_rng(0)
X = (RNG.uniform(1, 2, 300) * RNG.choice([-1, 1], 300))[:, None]
Y = 0.1 * RNG.normal(size=300)  # Nothing is learned, so the gates shrink.
BINNED = {"gate": 5.0, "bins": 16, "steps": 800, "learning_rate": 0.03}
GAP = np.array([[-0.5], [0.0], [0.5]])


@pytest.fixture(scope="module")
def trained(quick_fit):
    """One line through the ramps, so that the rows pin every weight but those of the gap."""
    return quick_fit(X, Y, hidden=(), drop_rate=1e-9, **BINNED)


def curved(posterior, **options):
    return posterior.with_curvature(X, Y, curvature_prior=0.01, **options)


def test_shares_are_a_histogram():
    bins, x = Bins(1, 16), torch.tensor(X).float()
    bins.place(x)
    edges = np.r_[bins.start[0] - 0.25 / bins.slope[0], X.max()]
    np.testing.assert_allclose(bins.shares(x)[0], np.histogram(X, edges)[0] / 300, atol=0.015)


def test_a_gap_is_wide_and_the_rows_are_not(trained, monkeypatch):
    opened = curved(trained)
    monkeypatch.setattr(empty_bins, "OPEN_GATE", 0.0)
    closed = curved(trained)
    assert (opened.predict(GAP).epistemic_std > 2 * closed.predict(GAP).epistemic_std).all()
    assert opened.predict(X).std.mean() == pytest.approx(closed.predict(X).std.mean(), rel=0.02)
    assert opened.curvature.prior_precision == 0.01


def test_a_diagonal_is_pinned_by_the_rows_too(trained):
    spread = curved(trained, curvature="diagonal").predict(X).epistemic_std
    assert spread.max() < 0.3 * Y.std()


def test_one_row_a_file_and_functions_agree(trained, tmp_path):
    (posterior := curved(trained)).save(tmp_path / "model")
    expected = posterior.predict(np.r_[GAP, X], 200).epistemic_std[1]
    functions = posterior.sample_functions(200)(posterior.encode(GAP))
    alone = mcd.load(tmp_path / "model").predict(GAP[1:2], 200).epistemic_std[0]
    np.testing.assert_allclose([alone, functions[:, 1].std()], expected, rtol=0.02)
