"""SVI, the Gaussian process and NUTS, behind one protocol."""
