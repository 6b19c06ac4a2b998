"""Real processes training under seeded faults. `python -m benchmarks.chaos` has more options."""
