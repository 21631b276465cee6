"""The methods, by the names that `guides.named` gives them."""

from pyro_mcd.methods import estimator
from pyro_mcd.methods.base import Method
from pyro_mcd.methods.gp import method as gp
from pyro_mcd.methods.sampling.method import MCLMC, NUTS
from pyro_mcd.methods.svi import method as svi

METHODS: dict[str, Method] = {
    "svi": svi,
    "gp": gp,
    "nuts": NUTS,
    "mclmc": MCLMC,
    "estimator": estimator,
}
