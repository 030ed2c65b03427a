"""Feint beside its peers: python -m benchmarks TOPIC --folder FOLDER. See docs/benchmarks.md."""
