import numpy as np
import pandas as pd
import pytest
from torch import nn

import pyro_mcd as mcd
from pyro_mcd._utils import arviz_versions, limits
from pyro_mcd.data.tables.table_inputs import TableInputs, checked_table


def test_every_kind_of_column_is_learned_from(quick_fit, orchard):
    table, new = orchard(400), orchard(200, seed=1)
    posterior = quick_fit(table, "crop", steps=300, drop_rate=0.001)
    assert (
        np.sqrt(np.mean((posterior.predict(new).mean - new.crop) ** 2)) < 0.5 < new.crop.std() / 5
    )


def test_text_in_a_dataframe_is_read_as_in_a_file(quick_fit, orchard):
    table = orchard()
    posterior = quick_fit(table, "crop")
    retyped = table.astype(str).rename(columns=str.upper).iloc[:, ::-1]
    retyped["KIND"] = " " + retyped.KIND.str.title()
    np.testing.assert_allclose(posterior.predict(retyped).mean, posterior.predict(table).mean)
    np.testing.assert_allclose(
        quick_fit(table.drop(columns="crop").astype(str), table.crop).predict(table).mean,
        posterior.predict(table).mean,
    )


def test_useless_columns_and_rows_are_left_out_with_notices(quick_fit, orchard):
    table = orchard()
    messy = table.assign(tag=[f"T{i}" for i in range(80)], farm="North")
    messy.loc[:2, "farm"] = ["north", "Ｎorth", "North."]
    messy = pd.concat([messy, messy[:3].assign(crop=np.nan, kind="fig")], ignore_index=True)
    with pytest.warns(mcd.Notice) as caught:
        posterior = quick_fit(messy, "crop")
    said = " ".join(str(notice.message) for notice in caught)
    for expected in ("3 of 83 rows", "['tag'] are left out", "constant columns ['farm']"):
        assert expected in said
    np.testing.assert_array_equal(
        posterior.predict(table).mean, quick_fit(table, "crop").predict(table).mean
    )


@pytest.mark.parametrize("name", ["Air Quality Index", "Reynolds number", "NO", "customer id"])
def test_numbers_are_kept_whatever_their_name(name):
    values = np.random.default_rng(0).integers(5000, size=100)
    inputs = TableInputs.of(checked_table(pd.DataFrame({name: values, "b": values % 2})))
    np.testing.assert_array_equal(inputs.encode(np.c_[values, values % 2])[:, 0], values)


@pytest.mark.parametrize("values", [range(1, 366), range(90)])
def test_a_column_that_may_name_the_rows_is_kept_with_a_notice(values):
    table = checked_table(pd.DataFrame({"a": values, "b": np.sin(np.arange(len(values)))}))
    with pytest.warns(mcd.Notice, match="'a' is used as an input"):
        assert TableInputs.of(table).names == ("a", "b")


def test_a_comparison_learns_its_preprocessing_from_training_rows_alone(orchard, fixed):
    table = orchard()
    table.loc[0, "kind"] = "fig"
    comparison = mcd.compare(table, "crop", ["dropout"], splits=3, **fixed)
    for fitted, rows in zip(comparison.posteriors["dropout"], comparison.test_rows, strict=True):
        columns = {column.name: column for column in fitted.inputs.columns}
        assert columns["height"].fill == table.drop(index=rows).height.median()
        assert ("fig" in columns["kind"].levels) == (0 not in rows)


def test_names_reach_arviz_and_the_plots(quick_fit, orchard, tmp_path):
    table = orchard()
    posterior = quick_fit(table, "crop")
    data = posterior.to_arviz(table, table.crop, draws=5)
    data.to_netcdf(str(tmp_path / "data.nc"))
    inputs = arviz_versions.datasets(data)["constant_data"]
    assert all(name in str(inputs) for name in ("height", "kind", "watered", "picked"))
    (axes,) = mcd.plot_bands(posterior, table, table.crop).axes
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("height", "crop")


def test_a_stray_word_never_makes_a_number_a_category(quick_fit, orchard):
    table = orchard().astype({"height": object})
    table.loc[7, "height"] = "tall"
    with pytest.raises(ValueError, match="row 7: the column 'height' holds 'tall'"):
        quick_fit(table, "crop")


def test_sizes_past_the_limits_are_refused(quick_fit, orchard):
    with pytest.raises(ValueError, match="columns: 20,001 is over the limit"):
        quick_fit(pd.DataFrame(np.eye(2, limits.MAX_COLUMNS + 1)), np.ones(2))
    posterior, table = quick_fit(orchard(), "crop"), orchard(200_000)
    with pytest.raises(ValueError, match="draws × rows"):
        posterior.predict(table, draws=limits.MAX_DRAWS)
    with pytest.raises(ValueError, match="a result for each draw"):
        posterior.predict(table, draws=10_000).sample()


def test_the_target_is_never_an_input(quick_fit, orchard):
    table = orchard()
    with pytest.warns(mcd.Notice, match="x holds the target"):
        assert "crop" not in quick_fit(table, table.crop).columns


def test_targets_and_groups_can_be_named_everywhere(quick_fit, orchard, fixed):
    table = orchard().assign(double=lambda t: 2 * t.crop)
    assert mcd.fit(table, ["crop", "double"], **fixed).predict(table).mean.shape == (80, 2)
    posterior, holed = quick_fit(table, "crop"), table.assign(crop=table.crop[3:])
    with pytest.warns(mcd.Notice, match="3 of 80 rows have no target"):
        data = posterior.to_arviz(holed, "crop", draws=2)
    np.testing.assert_array_equal(arviz_versions.datasets(data)["observed_data"].y, table.crop[3:])
    np.testing.assert_array_equal(
        *(posterior.conformal(table, y).interval(table) for y in ("crop", table.crop))
    )
    for plot in (mcd.plot_bands, mcd.plot_calibration):
        assert plot(posterior, table, "crop").axes
    comparison = mcd.compare(table, "crop", ["dropout"], splits=3, groups="kind", **fixed)
    assert [table.kind[rows].nunique() for rows in comparison.test_rows] == [1, 1, 1]
    with pytest.raises(ValueError, match="3 groups are too few for 5 splits"):
        mcd.compare(table, "crop", groups="kind", **fixed)


def test_a_date_can_have_a_gap(orchard):
    table = orchard()
    ((train, test),) = mcd.GapSplit("picked").split(table)
    assert not table.picked[train].between(table.picked[test].min(), table.picked[test].max()).any()
    checks = mcd.check_uncertainty(table, "crop", ["gp"], feature="picked", repeats=1)
    assert checks.passed["gp", "far away"]


def test_the_mean_network_takes_an_encoded_table(quick_fit, orchard):
    table = orchard()
    posterior = quick_fit(table, "crop", guide="map")
    outputs = posterior.mean_network()(posterior.encode(table)).detach()
    np.testing.assert_allclose(outputs[:, 0], posterior.predict(table).mean, atol=1e-4)


def test_encoding_keeps_the_digits_of_a_column_with_a_large_offset(quick_fit, line):
    x, y = line()
    table = pd.DataFrame(x).assign(stamp=1.7e9 + 10 * y)
    posterior = quick_fit(table, y, guide="map")
    outputs = posterior.mean_network()(posterior.encode(table)).detach()
    np.testing.assert_allclose(outputs[:, 0], posterior.predict(table).mean, atol=1e-4)


def test_a_table_may_lack_some_of_a_networks_classes(quick_fit, orchard):
    table = orchard()
    with pytest.warns(mcd.Notice, match="only 2 of the classes"):
        posterior = quick_fit(
            table[["kind"]], 2 * table.watered, net=nn.Linear(3, 4), likelihood="categorical"
        )
    assert posterior.classes.tolist() == [0, 1, 2, 3]
