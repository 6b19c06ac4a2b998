"""`gradnet launch --ray`. These modules need the `ray` extra."""
