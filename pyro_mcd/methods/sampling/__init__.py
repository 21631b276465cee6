"""Markov chains on the very model that the guides approximate: NUTS, and microcanonical ones."""
