import numpy as np
import pytest
import torch

import pyro_mcd as mcd
from pyro_mcd.models.mlp import RAMP, Bins
from pyro_mcd.tuning import numbers


def test_each_ramp_is_numpys_interpolation_across_its_bin():
    x = torch.column_stack([torch.randn(101), torch.arange(101) % 2.0])
    bins, new = Bins(2, 4), 3 * torch.randn(50, 2)
    bins.place(x)
    edges = np.sort([*np.linspace(x[:, 0].min(), x[:, 0].max(), 4), np.median(x[:, 0])])
    ramps = [np.interp(new[:, 0], edges[k : k + 2], [-RAMP, RAMP]) for k in range(4)]
    np.testing.assert_allclose(bins(new)[:, :6], np.column_stack([new, *ramps]), atol=1e-5)
    assert not bins(new)[:, 6:].any()  # A column of two values needs no ramps.


@pytest.mark.slow
def test_the_search_takes_bins_for_sharp_steps_and_they_save(monkeypatch, tmp_path):
    monkeypatch.setattr(numbers, "LARGE_ROWS", 0)
    rng = np.random.default_rng(0)
    x = rng.uniform(size=(1500, 2))
    y = rng.normal(size=20)[(20 * x[:, 0]).astype(int)] + 0.1 * rng.normal(size=1500)
    posterior = mcd.fit(x, y, steps=150, likelihood="heteroscedastic", ensemble=1)
    assert posterior.settings.bins == 64
    posterior.save(tmp_path / "model")
    loaded, x = mcd.load(tmp_path / "model"), np.array([[0.5, 0.5], [0.5, 30]])
    prediction = posterior.predict(x, 8)
    np.testing.assert_array_equal(loaded.predict(x, 8).std, prediction.std)
    drawn = loaded.sample_functions(8)(torch.tensor(x))
    np.testing.assert_allclose(drawn, prediction.mean_draws(), rtol=1e-3, atol=1e-3)
    assert prediction.epistemic_std[1] > 3 * prediction.epistemic_std[0]


def test_too_many_bins_are_refused(quick_fit, line):
    with pytest.raises(ValueError, match="use fewer bins"):
        quick_fit(*line(), bins=10**9)
