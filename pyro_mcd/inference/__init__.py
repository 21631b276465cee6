"""The ELBO, per-example noise, replicas and the SVI loop."""
