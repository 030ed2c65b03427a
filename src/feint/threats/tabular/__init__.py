"""Threats on tables."""
