"""Converts tables to memory-mapped shards, and trains from those. `data.io.shards` has the format and its reader."""
