"""`gradnet launch --ray`. Only `config` may be imported without the `ray` extra."""
