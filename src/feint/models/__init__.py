"""Users' models, taken as they are, and the fast gradient path."""
