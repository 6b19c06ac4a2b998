"""Messages and state machines, without I/O and without a clock. Private."""
