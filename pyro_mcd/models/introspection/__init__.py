"""Finding out what a user's network does."""
