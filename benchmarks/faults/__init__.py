"""Seeded faults in running jobs."""
