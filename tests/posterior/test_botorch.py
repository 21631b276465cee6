import numpy as np
import pytest
import torch


@pytest.mark.slow
def test_a_subset_of_the_outputs_has_their_distribution(quick_fit, line):
    x, y = line(20)
    model = quick_fit(x, np.c_[y, -y, x[:, 0]], steps=2).to_botorch(8)
    subset, rows = model.subset_output([2, 0]), torch.tensor(x[:4])
    assert (model.num_outputs, subset.num_outputs) == (3, 2)
    whole = model.posterior(rows)
    torch.testing.assert_close(subset.posterior(rows).mean, whole.mean[:, [2, 0]])
    last = subset.subset_output([0]).posterior(rows)
    torch.testing.assert_close(last.variance, whole.variance[:, 2:])
