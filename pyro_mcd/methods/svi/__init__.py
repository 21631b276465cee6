"""Stochastic variational inference, which trains every guide."""
