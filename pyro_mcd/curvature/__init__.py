"""The covariance that the training rows leave to a fit's weights. docs/method.md derives it."""
