"""Posterior draws, the predictive mixture and its scores."""
