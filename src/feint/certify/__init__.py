"""Solvers that prove what they do not find, and the audit of their proofs."""
