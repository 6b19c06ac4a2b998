"""Whole training runs of a transformer through `gradnet.torch`."""
