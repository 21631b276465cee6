"""The fitted object."""
