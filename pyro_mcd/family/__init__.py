"""The row mixture, its KL divergences and their link to weight decay."""

from pyro_mcd.family import kl  # noqa: F401  (importing it registers the KL)
