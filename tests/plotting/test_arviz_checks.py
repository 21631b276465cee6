import numpy as np
import pytest
from matplotlib import pyplot

import pyro_mcd as mcd
from pyro_mcd._utils import arviz_versions
from pyro_mcd.io.arviz_data import as_dataset


def arviz_data(observed, simulated, names):
    dims = ["row", "output"]
    groups = {
        "observed_data": {"y": (dims, observed)},
        "posterior_predictive": {"y": (["chain", "draw", *dims], simulated[None])},
    }
    return arviz_versions.build(
        {
            name: as_dataset(group, {"output": names}).assign_attrs(target=", ".join(names))
            for name, group in groups.items()
        }
    )


@pytest.mark.parametrize("plot", [mcd.plot_ppc, mcd.plot_pit])
def test_each_target_gets_a_labelled_panel_in_its_own_units(plot):
    values = np.random.default_rng(0).normal([0, 1000], 1, size=(11, 30, 2))
    figure = plot(arviz_data(values[0], values[1:], ["width", "cost"]))
    assert [axes.get_xlabel().split()[-1] for axes in figure.axes] == ["width", "cost"]
    assert all(axes.get_ylabel() for axes in figure.axes)
    assert figure.get_supxlabel()
    if plot is mcd.plot_ppc:
        centres = [np.mean(axes.get_xlim()) for axes in figure.axes]
        assert centres == pytest.approx([0, 1000], abs=3)


def test_the_pit_of_calibrated_counts_is_uniform():
    counts = np.random.default_rng(0).poisson(0.3, size=(101, 500, 1))
    (axes,) = mcd.plot_pit(arviz_data(counts[0], counts[1:], ["visits"])).axes
    curve = max((np.asarray(line.get_ydata()) for line in axes.lines), key=len)
    uniform, within = (1, 0.3) if axes.get_ylabel() == "density" else (0, 0.07)
    assert np.abs(curve - uniform).max() < within


@pytest.mark.parametrize("plot", [mcd.plot_ppc, mcd.plot_pit])
def test_a_check_is_drawn_in_the_users_axes(plot):
    values = np.random.default_rng(0).normal(size=(11, 30, 2))
    data, (figure, axes) = arviz_data(values[0], values[1:], ["a", "b"]), pyplot.subplots(3)
    assert plot(data, ax=axes[1:]) is figure
    assert pyplot.get_fignums() == [figure.number]
    assert [each.has_data() for each in axes] == [False, True, True]
    assert not figure.get_suptitle()
    with pytest.raises(ValueError, match="2 panel"):
        plot(data, ax=axes[0])
