"""Sites, whose ranks join a run as one peer: the time of a step, and the memory of a rank."""
