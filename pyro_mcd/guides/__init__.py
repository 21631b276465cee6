"""Pyro guides over any model."""
