"""Plots. Each returns a Matplotlib figure, and shows users' names as plain text."""
