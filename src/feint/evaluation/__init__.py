"""Diagnoses a model and spends the budget on it."""
