"""Sums one share of an attempt, shard by shard, while the uploads arrive. Private.

host        `Reducer`: takes assignments and makes reports, the same in every kind of node
remote      what a peer or a dedicated reducer adds to it: tickets, a timer, uploads of its share
dedicated   a process that only reduces
pipeline    buffers the uploads, and streams the result
summation   the arithmetic
"""
