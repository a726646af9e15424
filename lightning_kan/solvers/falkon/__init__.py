"""Kernel ridge and logistic regression on Nystrom centres."""
