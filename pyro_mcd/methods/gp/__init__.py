"""Exact regression with the kernel of an infinitely wide network."""
