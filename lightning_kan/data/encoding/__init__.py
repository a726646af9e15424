"""Encoders, which turn the columns of a table into the inputs and targets of a model, and how they are fitted."""
