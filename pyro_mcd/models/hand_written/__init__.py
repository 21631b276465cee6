"""A Pyro model that the user wrote, made fit to train, predict and save."""
