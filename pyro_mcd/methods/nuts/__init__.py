"""Pyro's NUTS on the very model that the guides approximate."""
