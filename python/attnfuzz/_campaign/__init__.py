"""`attnfuzz campaign`, which spreads the shards of a run over a Ray cluster."""
