import numpy as np
import pytest


@pytest.mark.slow
@pytest.mark.parametrize("classifies", [False, True])
def test_a_bad_model_gets_its_guaranteed_coverage(quick_fit, line, classifies):
    def rows(count, seed):
        x, y = line(count, seed)
        return x, np.array(["a", "b", "c"])[np.digitize(y, [-1, 1])] if classifies else y

    posterior, covered = quick_fit(*rows(30, 0), steps=2), []
    for seed in range(1, 151):
        x, y = rows(109, seed)
        conformal = posterior.conformal(x[:9], y[:9], draws=5)
        if classifies:
            covered.append(conformal.class_sets(x[9:], 0.75)[y[9:, None] == posterior.classes])
        else:
            lower, upper = conformal.interval(x[9:], 0.75)
            covered.append((lower <= y[9:]) & (y[9:] <= upper))
    assert np.mean(covered) == pytest.approx(8 / 10, abs=0.035)  # ceil(10 × 0.75) / 10


def test_too_few_calibration_rows_are_refused(quick_fit, line):
    x, y = line(8)
    with pytest.raises(ValueError, match="needs 9 calibration rows, got 8"):
        quick_fit(*line()).conformal(x, y).interval(x, 0.9)


@pytest.mark.filterwarnings("ignore:The likelihood")
@pytest.mark.parametrize("likelihood", ["log-normal", "poisson"])
def test_intervals_stay_inside_the_support(quick_fit, line, likelihood):
    x, logs = line(2300)
    y = np.exp(logs / 2) if likelihood == "log-normal" else np.floor(np.exp(logs / 2))
    posterior = quick_fit(x[:100], y[:100], likelihood=likelihood, guide="dropout", steps=5)
    lower, upper = posterior.conformal(x[100:1200], y[100:1200], draws=10).interval(x[1200:], 0.8)
    covered = np.mean((lower <= y[1200:]) & (y[1200:] <= upper))
    if likelihood == "log-normal":
        assert (lower.min() > 0, covered) == (True, pytest.approx(0.8, abs=0.04))
    else:  # Counts tie, and a tie is covered.
        assert (lower.min(), 0.77 < covered < 0.9, (upper % 1).any()) == (0, True, False)
