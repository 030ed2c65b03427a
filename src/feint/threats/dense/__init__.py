"""Threats on arrays and images."""
