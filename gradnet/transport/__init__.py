"""The network: the control channel, the streams for bulk bytes, TLS and tokens. Private."""
