"""A network, a prior and a likelihood as a Pyro model."""
