"""Fitting, the fitted object and its export to ArviZ."""
