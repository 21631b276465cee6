"""Comparing guides, and plots."""
