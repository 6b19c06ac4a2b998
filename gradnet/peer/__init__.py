"""A peer: `blocking` and `awaited` are its facades, over `calls`, which is over `node`."""
