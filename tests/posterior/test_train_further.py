import numpy as np
import pandas as pd
import pytest

import pyro_mcd as mcd

RNG = np.random.default_rng(0)
X = RNG.uniform(size=(200, 2))
Y = 10 * X[:, 0] + 0.2 * RNG.normal(size=200)
SETTINGS = {"guide": "dropout", "drop_rate": (0, 0.001), "steps": 400}


@pytest.fixture(scope="module")
def posterior(quick_fit):
    return quick_fit(X, Y, **SETTINGS)


def further(posterior, x, y):
    with pytest.warns(mcd.Notice, match="The rows are kept"):
        return posterior.train_further(np.r_[X, x], np.r_[Y, y])


def test_new_rows_far_from_the_old_ones_count(posterior):
    x = np.array([[7.9, 0.2], [8.0, 0.5], [8.1, 0.7]])
    assert posterior.predict(x).mean.min() > 30
    np.testing.assert_allclose(further(posterior, x, [12.0] * 3).predict(x).mean, 12, atol=2)


def test_one_wild_input_leaves_the_other_rows_as_they_were(posterior):
    prediction = further(posterior, [[9999, 0.5]], [5.0]).predict(X)
    assert np.std(prediction.mean - Y) < 0.4
    assert prediction.aleatoric_std.mean() < 0.5


@pytest.mark.slow
@pytest.mark.parametrize("peak", [80, 9999])
def test_the_noise_of_each_column_follows_its_new_targets(quick_fit, peak):
    y = np.c_[Y, Y]
    posterior = quick_fit(X, y, **SETTINGS)
    y[:3, 0] = peak
    with pytest.warns(mcd.Notice):
        prediction = posterior.train_further(X, y).predict(X)
    errors = np.sqrt(np.mean((prediction.mean - y) ** 2, 0))
    assert prediction.aleatoric_std[0, 0] == pytest.approx(errors[0], rel=0.25)
    assert prediction.aleatoric_std[0, 1] < 2 * errors[1]


def test_a_column_that_was_constant_is_learned_once_it_varies(quick_fit):
    old, new = X * [1, 0], X * [1, 0] + [0, 1]
    posterior = quick_fit(old, Y, **SETTINGS).train_further(np.r_[old, new], np.r_[Y, Y + 5])
    assert np.mean(posterior.predict(new).mean - posterior.predict(old).mean) == pytest.approx(
        5, 0.1
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"shop": "west"}, "'shop' .*'west'"), ({"floor": 2}, "'floor' now varies")],
)
def test_what_the_network_has_no_input_for_is_refused(quick_fit, change, cause):
    old = pd.DataFrame({"a": X[:, 0], "shop": ["north", "south"] * 100, "floor": 1, "y": Y})
    with pytest.warns(mcd.Notice, match="constant"):
        posterior = quick_fit(old, "y")
    both = pd.concat([old, old.assign(**change)], ignore_index=True)
    with pytest.raises(ValueError, match=cause):
        posterior.train_further(both, "y")
    only_old = posterior.train_further(both, "y", sample_weight=1.0 * (both.index < 200))
    assert only_old.model.data_size == 200
