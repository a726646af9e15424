"""The Cox model with an L1 penalty."""
