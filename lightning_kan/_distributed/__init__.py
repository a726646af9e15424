"""The machinery of `kan_ps`: starting workers, knowing who is alive, exchanging weights and sharing batches."""
