"""A regression through the origin, whose one weight has a posterior in closed form."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

import pyro_mcd as mcd


@dataclass
class Slope:
    x: np.ndarray
    y: np.ndarray

    def exact(self, temperature=1.0, prior_mean=0.0, prior_sd=1.0):
        """The mean and standard deviation under a Gaussian prior and noise of 1."""
        x = self.x[:, 0]
        precision = x @ x / temperature + prior_sd**-2
        return (x @ self.y / temperature + prior_mean / prior_sd**2) / precision, precision**-0.5

    def log_likelihood(self, slopes):
        return -0.5 * ((self.y - slopes[:, None] * self.x[:, 0]) ** 2).sum(1)

    def fit(self, **options):
        defaults = {"net": nn.Linear(1, 1, bias=False), "likelihood": mcd.Gaussian(tau=1.0)}
        defaults |= {} if "prior" in options else {"lengthscale": 1.0}
        if options.get("guide") == "mclmc":
            defaults |= {"chains": 4, "samples": 500, "thinning": 8}
        else:
            defaults |= {"steps": 3000, "learning_rate": 0.03, "kl_warmup": 0.0}
        return mcd.fit(self.x, self.y, standardise=False, **defaults | options)

    @staticmethod
    def found(posterior):
        prediction = posterior.predict(torch.ones(1, 1), draws=4000)
        return prediction.mean[0], prediction.epistemic_std[0]


@pytest.fixture(scope="session")
def slope():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(12, 1))
    return Slope(x, 0.8 * x[:, 0] + rng.normal(size=12))
