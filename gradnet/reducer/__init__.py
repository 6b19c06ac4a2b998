"""Sums contributions shard by shard, as they arrive. Private."""
