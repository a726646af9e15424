"""A whole run: training into a folder with the default strategy and callbacks, as the program and `fit` do."""
