"""Tables on disk as memory-mapped shards: their format, writing them, and training from them."""
