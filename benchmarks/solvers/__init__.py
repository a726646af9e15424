"""The solvers against their peers, and on two ranks against one. Run `python -m benchmarks.solvers`."""
