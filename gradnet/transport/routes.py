"""The paths and headers of the peers' protocol."""

CONTROL = "/v1/control"
CONTRIBUTION = "/v1/steps/{step}/attempts/{attempt}/contribution"
PROVISIONAL = "/v1/steps/{step}/attempts/{attempt}/result"
RESULTS = "/v1/results/{first}/{last}"
STATE = "/v1/transfers/{transfer}"

LINK_HEADER = "Gradnet-Link"
"""Carries the secret from `Welcome`, which says whose request this is."""

READ_BUFFER_BYTES = 256 * 1024
