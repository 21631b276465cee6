"""The settings of a fit, and choosing them on validation rows."""
