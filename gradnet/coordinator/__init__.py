"""The daemon: drives the state machine and serves HTTP. Private."""
