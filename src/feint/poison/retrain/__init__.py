"""Retrains copies of the user's model. Every figure that poisoning reports comes from these."""
