"""SVI, the samplers, the Gaussian process and estimators, behind one protocol."""
