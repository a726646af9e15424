"""Implicit-feedback matrix factorisation: ALS and BPR."""
