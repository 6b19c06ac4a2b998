"""The URL paths and HTTP headers of the peers' protocol."""

CONTROL = "/v1/control"
STREAM = "/v1/stream"

UPGRADE = "gradnet-stream"
"""What a request for a stream on a raw TCP connection names in `Upgrade`."""

CHANNEL_HEADER = "Gradnet-Channel"
"""Carries the secret from `Welcome`, which says whose request this is."""
TICKET_HEADER = "Gradnet-Ticket"
PROOF_HEADER = "Gradnet-Proof"
"""Between nodes, these two replace the token and channel id: see `protocol/planning/routes.py`."""
SESSION_HEADER = "Gradnet-Session"
KEYS_HEADER = "Gradnet-Keys"
"""A dialler names its TLS session, and gets keys if that is the dialled node's own session."""
COORDINATOR_PROOF = "coordinator"
"""The coordinator's proof is no secret, as `client.py` has already recognised the coordinator."""

READ_BUFFER_BYTES = 256 * 1024
