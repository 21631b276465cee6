"""The methods, by the names that `Settings.method` gives them."""

from pyro_mcd.methods import effort, estimator
from pyro_mcd.methods.base import Method
from pyro_mcd.methods.gp import method as gp
from pyro_mcd.methods.sampling.method import MCLMC, NUTS
from pyro_mcd.methods.svi import method as svi

METHODS: dict[str, Method] = {
    "svi": svi,
    "effort": effort,
    "gp": gp,
    "nuts": NUTS,
    "mclmc": MCLMC,
    "estimator": estimator,
}
