"""How observations are distributed, given a network's outputs."""
