"""The paths and headers of the peers' protocol."""

CONTROL = "/v1/control"
CONTRIBUTION = "/v1/steps/{step}/attempts/{attempt}/contribution"
PROVISIONAL = "/v1/steps/{step}/attempts/{attempt}/result"
SHARE = "/v1/steps/{step}/attempts/{attempt}/share"
PIPE = "/v1/pipe"
RESULTS = "/v1/results/{first}/{last}"
STATE = "/v1/transfers/{transfer}"

LINK_HEADER = "Gradnet-Link"
"""Carries the secret from `Welcome`, which says whose request this is."""
TICKET_HEADER = "Gradnet-Ticket"
PROOF_HEADER = "Gradnet-Proof"
"""Between nodes, these two stand in for the token and the link: see `protocol/tickets.py`."""
NO_PROOF = "coordinator"
"""The coordinator's, which is known by its URL."""

READ_BUFFER_BYTES = 256 * 1024
