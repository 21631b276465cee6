import numpy as np
import pandas as pd
import pytest

import pyro_mcd as mcd
from pyro_mcd.evaluation import neighbours
from pyro_mcd.evaluation.reference import Distances
from pyro_mcd.evaluation.verdict import Ranking, describe_distances

ONE_SPLIT = [(range(40), range(40, 70))]


@pytest.mark.slow
def test_all_guides_get_one_model_and_the_exact_one_is_closest(line):
    """For a linear model, the Laplace approximation is all but exact."""
    x, y = line(70)
    x[:, 1] = x[:, 0] + 0.1 * x[:, 1]
    options = {"hidden": (), "thinning": 10, "splits": ONE_SPLIT, "steps": 1000}
    comparison = mcd.compare(x, y, ["map", "mean-field", "laplace"], reference="mclmc", **options)
    for (fit,) in comparison.posteriors.values():
        settings = fit.settings
        assert (settings.hidden, settings.lengthscale, settings.likelihood) == ((), 1, "gaussian")
        assert settings.noise_scale in (None, 1)
    distances = comparison.distances()
    assert distances.wasserstein.idxmin() == distances.correlation_error.idxmin() == "laplace"
    assert 0 < distances.reference_error["map"] < distances.wasserstein["map"] / 3
    assert np.isnan(distances.correlation_error["map"])
    assert comparison.table.within_noise.isna().all()
    lines = str(comparison).splitlines()
    assert lines[0] == "Take laplace: laplace is closest to the exact posterior."
    assert lines[2].startswith("Too sure: map has 0%")
    assert not any(word in str(comparison) for word in ("elbo", "candidates", "nan", "NaN"))
    html = comparison.report(refit=False).html
    assert all(text in html for text in (lines[0], "its own halves", "joint_log_density"))


@pytest.mark.slow
def test_chains_that_have_not_mixed_are_never_called_exact(line, fixed):
    short = {"chains": 2, "samples": 5, "thinning": 1, "splits": ONE_SPLIT}
    with pytest.warns(mcd.Notice, match="not converged"):
        comparison = mcd.compare(*line(70), reference="mclmc", **short, **fixed)
    assert "mclmc did not converge" in comparison.verdict
    assert "exact posterior" not in comparison.verdict


@pytest.mark.parametrize(
    ("errors", "scores", "advice"),
    [
        ((0.1, 0.1), [0, 0], "Take a: a is closest"),
        ((0.3, 0.1), [0, 0], "Take b: the guides are equally close"),
        ((0.3, 0.3), [0, 0], "Take a or b: the guides are equally close"),
        ((0.1, 0.1), [-1, -1.01], "Take b: it predicts clearly better, although a is closest"),
    ],
)
def test_no_guide_is_ranked_by_less_than_the_references_error(errors, scores, advice):
    measures = ["wasserstein", "correlation_error", "spread_ratio"]
    table = pd.DataFrame([[1.0, 0.4, 0.95], [1.2, 0.2, 1.3]], ["a", "b"], measures)
    distances = Distances("mclmc", table, dict(zip(measures, [*errors, 1.0], strict=True)))
    ranking = Ranking({"a": np.array(scores), "b": np.zeros(2)}, *np.full((2, 2), 50))
    first, _, last = describe_distances(distances, ["a", "b"], True, ranking)
    assert first.startswith(advice)
    assert last == "Too cautious: b has 130% of the reference's spread."


@pytest.mark.parametrize(
    ("guides", "reference", "cause"),
    [
        ({"wide": {"hidden": (9,)}}, "mclmc", "'wide' sets its own hidden"),
        (["dropout"], "dropout", "reference must be one of"),
        (["dropout"], "gp", "reference must be one of"),
    ],
)
def test_a_reference_of_another_model_is_refused(line, guides, reference, cause):
    with pytest.raises(ValueError, match=cause):
        mcd.compare(*line(), guides, reference=reference)


def test_only_a_guide_with_joint_structure_gains_on_groups(line, fixed, monkeypatch):
    x, y = line(70)
    x, y = np.r_[x[:40], x[40:] + 20], np.r_[y[:40], y[40:] - 10]
    options = fixed | {"drop_rate": None, "splits": ONE_SPLIT, "draws": 40}
    comparison = mcd.compare(x, y, ["map", "laplace"], **options)
    gain = comparison.table.joint_log_density - comparison.table.log_density
    assert gain["map"] == pytest.approx(0, abs=1e-6)
    assert gain["laplace"] > 0.5
    assert "Jointly, on groups of neighbouring rows, laplace leads map by" in comparison.verdict
    monkeypatch.setattr(neighbours, "GROUPS_AT_ONCE", 2)
    in_parts = mcd.compare(x, y, ["laplace"], **options).scores("laplace")["joint_log_density"]
    np.testing.assert_allclose(in_parts, comparison.scores("laplace")["joint_log_density"], 1e-4)
