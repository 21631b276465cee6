import numpy as np
import pandas as pd
import pytest

import pyro_mcd as mcd
from pyro_mcd._utils.limits import MAX_CATEGORIES
from pyro_mcd.data.file_roles import TableFile
from pyro_mcd.data.tables.table_inputs import TableInputs, checked_table


def table_of(effects, rows=240, slope=1.0):
    """`y` is a line in `a`, plus the effect of each label in `g`."""
    rng = np.random.default_rng(0)
    which, a = rng.integers(len(effects), size=rows), rng.normal(size=rows)
    y = slope * a + np.array([*effects.values()])[which] + 0.1 * rng.normal(size=rows)
    return pd.DataFrame({"g": np.array([*effects], object)[which], "a": a, "y": y})


@pytest.mark.parametrize("slope", [1, 100])
@pytest.mark.parametrize(
    "effects",
    [
        {"AA": 0, "Aa": 0, "aa": 1},
        {"None": 1, "Mild": 0, "-": 0, "?": 0},
        {"none": 1, "yes": 0, "no": 0, None: 0},
        {"NA": 1, "EU": 0, None: 0},
    ],
)
def test_labels_that_the_target_tells_apart_stay_apart(quick_fit, effects, slope):
    posterior = quick_fit(table_of(effects, slope=slope), "y")
    inputs = posterior.encode(pd.DataFrame({"g": [*effects], "a": 0.0}))[:, :-1]
    np.testing.assert_array_equal(inputs @ inputs.T, np.eye(len(effects)))


@pytest.mark.parametrize("others", ["Oak", "AA"])
def test_so_do_the_spellings_of_a_rare_label(quick_fit, others):
    table = table_of({others: 0})
    table.loc[:7, "g"] = ["AA", "aa"] * 4
    table.loc[:7, "y"] += [-5, 5] * 4
    assert {"AA", "aa"} <= {*quick_fit(table, "y").inputs.columns[0].levels}


def test_classes_tell_spellings_apart_too(quick_fit):
    table = table_of({"AA": 0, "aa": 2})
    posterior = quick_fit(table.assign(y=np.where(table.y > 1, "ill", "well")), "y")
    assert posterior.inputs.columns[0].levels == ("AA", "aa")


@pytest.mark.parametrize("every", [2, 10, 100])
def test_spellings_that_mean_the_same_give_the_clean_fit(quick_fit, every):
    table = table_of({"Oak": 0, "Elm": 3, None: 1})
    untidy = table.copy()
    untidy.loc[::every, "g"] = untidy.g.str.lower().fillna("n.a.")
    with pytest.warns(mcd.Notice, match="count as one"):
        posterior = quick_fit(untidy, "y")
    np.testing.assert_array_equal(
        posterior.predict(untidy).mean, quick_fit(table, "y").predict(table).mean
    )


@pytest.mark.filterwarnings("ignore:.*count as one")
@pytest.mark.parametrize(
    ("effects", "classes"),
    [
        ({"AA": 0, "Aa": 2, "aa": 4}, 3),
        ({"Yes": 0, "yes": 0, "no": 4}, 2),
        ({"none": 0, "yes": 2, "no": 4}, 3),
        ({"Na": 0, "K": 2, "NULL": 4}, 2),
    ],
)
def test_a_files_classes_stay_apart_if_the_inputs_tell_them_apart(tmp_path, effects, classes):
    table_of(effects).to_csv(tmp_path / "t.csv", index=False)
    assert TableFile(tmp_path / "t.csv").for_fitting("g")[1].nunique() == classes


def test_a_long_tail_is_pooled_and_its_column_stays(quick_fit, tmp_path):
    table = table_of({"A": 10, "B": -10})
    table.loc[100:, "g"] = [f"town {row}" for row in range(140)]
    with pytest.warns(mcd.Notice, match="142 labels in 'g', the rarest share one input"):
        quick_fit(table, "y").save(tmp_path / "m")
    new = pd.DataFrame({"g": ["A", "b", "town 3", "elsewhere"], "a": 0.0})
    inputs = mcd.load(tmp_path / "m").encode(new)[:, :-1]
    assert inputs.tolist() == [[1, 0, 0], [0, 1, 0], [0, 0, 1], [0, 0, 1]]


@pytest.mark.parametrize(("dtype", "repeats"), [(object, 4), ("category", 1)])
def test_labels_past_the_limit_are_pooled(dtype, repeats):
    labels = [f"t{i}" for i in range(1500)] * repeats + ["usual"] * 50
    with pytest.warns(mcd.Notice, match="share one input"):
        inputs = TableInputs.of(checked_table(pd.DataFrame({"town": labels}, dtype=dtype)))
    encoded = inputs.encode(pd.DataFrame({"town": ["usual", "t999"]}))
    assert encoded.nonzero().tolist() == [[0, MAX_CATEGORIES - 2], [1, MAX_CATEGORIES - 1]]
