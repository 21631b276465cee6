import numpy as np
import pytest
from torch import nn

import pyro_mcd as mcd


def test_an_array_may_have_no_more_columns_than_a_table():
    with pytest.raises(ValueError, match="columns: 20,001 is over the limit"):
        mcd.fit(np.zeros((4, 20_001)), np.arange(4.0))


@pytest.mark.parametrize("guide", [None, "mean-field", "nuts", "mclmc"])
def test_a_network_that_could_not_be_held_is_refused(line, guide):
    with pytest.raises(ValueError, match=r"weights: .* over the limit .* hidden"):
        mcd.fit(*line(), hidden=(10**5, 10**5), guide=guide)


def test_too_many_samples_are_refused_before_any_is_drawn(quick_fit, line):
    net, passes = nn.Linear(3, 1), []
    net.register_forward_hook(lambda *_: passes.append(1))
    prediction = quick_fit(*line(), net=net).predict(line(10**5)[0], 10**4)
    passes.clear()
    with pytest.raises(ValueError, match="fewer draws or rows"):
        prediction.sample()
    assert not passes
