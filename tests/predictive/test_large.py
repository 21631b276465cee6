import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import pyro_mcd as mcd
from pyro_mcd.data.tables import table_files, table_inputs
from pyro_mcd.predictive.mixture import Mixture

SIZES = np.array([0, 1, 7, 200, 2e4, 2e7, 2e9])
RATES = np.linspace(0.299, 0.301, 21)


@pytest.mark.parametrize("level", [0.003, 0.4, 0.97])
@pytest.mark.parametrize("rates", [RATES, 1 - RATES / 1e4, RATES / 1e4])
def test_binomial_quantiles_are_scipys(level, rates):
    part = dist.Binomial(torch.tensor(SIZES), torch.tensor(rates[:, None]), validate_args=False)
    counts, cdf = Mixture([part]).quantile(level).numpy(), stats.binom(SIZES, rates[:, None]).cdf
    assert (cdf(counts - 1).mean(0) < level).all()
    assert (cdf(counts).mean(0) >= level).all()


def test_a_models_interval_of_millions_of_trials_is_exact():
    def model(x, y=None):
        rate = pyro.sample("rate", dist.Beta(1.0, 1.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Binomial(x[:, 0], rate), obs=y)

    posterior = mcd.as_posterior(model, {"rate": np.full(4, 0.25)}, SIZES[2:4, None], [2, 50])
    found = posterior.predict(SIZES[2:6, None], 4).interval(0.9)
    np.testing.assert_allclose(found, stats.binom(SIZES[2:6], 0.25).interval(0.9), rtol=1e-7)


def test_large_counts_with_no_formula_for_their_cdf_are_sampled():
    part = dist.GammaPoisson(torch.full((2, 1, 1), 50.0).double(), 50 / 2e7)
    exact = stats.nbinom(50, 50 / (50 + 2e7))
    assert exact.cdf(Mixture([part]).quantile(0.9).item()) == pytest.approx(0.9, abs=0.01)


def test_a_table_that_is_encoded_in_pieces_is_predicted_as_a_whole(quick_fit, monkeypatch):
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"size": rng.normal(size=30), "kind": rng.choice(["a", "b", "c"], 30)})
    posterior = quick_fit(x, x["size"].to_numpy() + (x["kind"] == "a").to_numpy(), guide="dropout")
    x.loc[[3, 22], "size"] = np.nan
    with pytest.warns(mcd.Notice, match=r"missing in 2 row"):
        whole, pieces = posterior.predict(x, 20).to_frame(), posterior.predict(x, 20)
    monkeypatch.setattr(table_inputs, "ENCODED_NUMBERS", 25)
    x.loc[0, "size"] = 100.0  # The prediction has its own copy.
    pd.testing.assert_frame_equal(pieces.to_frame(), whole, atol=1e-5)


def test_a_long_table_is_written_as_pandas_would_write_it(tmp_path):
    rng = np.random.default_rng(0)
    values = rng.normal(size=40_000) * 10.0 ** rng.integers(-12, 20, 40_000)
    values[:7] = 0, 5, np.nan, np.inf, 1e-4, 1e10, 1e10 - 0.5
    table = pd.DataFrame({"a": values, "b": "x, y", "c": np.arange(len(values))})
    table_files.write_table(table, tmp_path / "t.csv")
    assert (tmp_path / "t.csv").read_text() == table.to_csv(index=False, lineterminator="\n")
