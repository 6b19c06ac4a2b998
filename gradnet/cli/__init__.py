"""The `gradnet` command. Private: its flags are the interface."""
