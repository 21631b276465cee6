"""`fit` and `adopt`."""
