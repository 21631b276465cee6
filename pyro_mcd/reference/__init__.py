"""Exact answers to hold guides against: the Gaussian process and NUTS."""
