"""The least change to a training set that teaches chosen weights (Mei and Zhu, 2015)."""
