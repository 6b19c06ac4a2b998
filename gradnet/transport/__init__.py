"""aiohttp: the control channel, shard streams and authentication. Private."""
