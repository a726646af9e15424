"""Benchmarks, run from a checkout as ``python -m benchmarks.<name>``. They are not installed."""
