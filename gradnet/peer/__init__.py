"""The peer node and its blocking facade. Import them from `gradnet`."""
