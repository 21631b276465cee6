import numpy as np
import pandas as pd
import pyro
import pytest
from pyro.distributions import Gamma, Normal

import pyro_mcd as mcd

pytestmark = pytest.mark.filterwarnings("ignore:.*have no target")


def positive(x, y=None):
    rate = pyro.sample("rate", Normal(0.0, 1.0)).exp()
    with pyro.plate("rows", len(x)):
        pyro.sample("y", Gamma(2.0, rate), obs=y)


@pytest.mark.parametrize(
    ("bad", "options"),
    [
        (0, {"likelihood": "log-normal"}),
        (-1, {"likelihood": "poisson"}),
        (-1, {"model": positive}),
        (np.inf, {"likelihood": "gaussian"}),
    ],
)
@pytest.mark.parametrize(
    ("index", "name"),
    [
        (None, "row 20"),
        (pd.RangeIndex(100, 130), "row 120"),
        (pd.RangeIndex(2, 32, name="line"), "line 22"),
    ],
)
def test_a_row_has_the_users_name_whichever_others_are_set_aside(line, bad, options, index, name):
    x, y, weights = line(30)[0], np.arange(1.0, 31), np.ones(30)
    y[[3, 20]], weights[:3] = (np.nan, bad), (0, 4, 0)
    x = x if index is None else pd.DataFrame(x, index)
    for call in (mcd.fit, mcd.compare):
        with pytest.raises(ValueError, match=f"at {name}\\b"):
            call(x, y, sample_weight=weights, **options)


def test_so_it_has_in_further_training_and_among_groups(quick_fit, line):
    table = pd.DataFrame(line(30)[0], range(100, 130)).assign(y=np.arange(1.0, 31))
    posterior = quick_fit(table, "y", likelihood="log-normal")
    table.loc[[103, 120], "y"] = np.nan, 0
    with pytest.raises(ValueError, match="at row 120"):
        posterior.train_further(table, "y")
    with pytest.raises(ValueError, match="groups has a missing value at row 120"):
        quick_fit(table, "y", groups=table.y.replace(0, np.nan))
