"""Hand-written models, against the published draws of long runs of Stan."""

import os
from pathlib import Path

import pytest
from posteriordb import errors

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("PYRO_MCD_POSTERIORDB" not in os.environ, reason="needs the draws"),
]


@pytest.mark.parametrize(
    ("name", "guide", "furthest", "tolerance"),
    [
        ("kidiq", None, 0.1, 0.06),
        ("earnings", None, 0.1, 0.06),
        ("eight_schools", None, 0.2, 0.15),
        ("kidiq", "laplace", 0.2, 0.1),
        ("earnings", "laplace", 0.2, 0.1),
        ("eight_schools", "mean-field+curvature", 0.3, 0.3),
    ],
)
def test_means_and_spreads_agree_with_the_reference(name, guide, furthest, tolerance):
    error, ratios = errors(Path(os.environ["PYRO_MCD_POSTERIORDB"]), name, guide)
    assert error.max() < furthest
    assert ratios == pytest.approx(1, abs=tolerance)
