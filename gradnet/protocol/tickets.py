"""How a node knows that a caller is a member, and the caller that it has reached the right node.

Both follow from the called node's link, a secret between it and the coordinator. So the run's
token never goes to an address that a peer has merely claimed.
"""

import hmac


def ticket_for(channel_id: str, caller: int) -> str:
    return f"{caller}-{_signed(channel_id, f'ticket {caller}')}"


def proof_for(channel_id: str, caller: int) -> str:
    return _signed(channel_id, f"proof {caller}")


def bearer_of(channel_id: str, ticket: str) -> int | None:
    """The node for which `ticket` was made, if it is genuine."""
    number = ticket.partition("-")[0]
    if not (ticket.isascii() and number.isdigit() and len(number) < 19):
        return None
    return int(number) if hmac.compare_digest(ticket, ticket_for(channel_id, int(number))) else None


def _signed(channel_id: str, text: str) -> str:
    return hmac.digest(channel_id.encode(), text.encode(), "sha256").hex()[:32]
