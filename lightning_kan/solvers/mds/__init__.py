"""Metric multidimensional scaling."""
