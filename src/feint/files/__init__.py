"""Reading users' models and data."""
