"""Sharing the batches of an epoch among workers that run at different speeds."""
