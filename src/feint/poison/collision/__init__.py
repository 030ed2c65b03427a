"""Clean-label poison that has its target's features (Shafahi and others, 2018)."""
