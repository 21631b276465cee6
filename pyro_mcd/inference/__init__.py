"""The ELBO, per-example noise, replicas, the SVI loop and its compilation."""
