"""`gradnet invite`."""

from gradnet.cli.options import load
from gradnet.cli.parser import Parser
from gradnet.settings.models import InviteConfig
from gradnet.settings.security import Invitation
from gradnet.transport.invitations import recall


def main(parser: Parser, arguments: list[str]) -> int:
    config = load(parser, InviteConfig, arguments).config
    kept = recall(config.listen.port if config.listen else None, config.state_dir)
    invitation = Invitation.parse(kept)
    if other := config.advertise:
        address = other._replace(port=other.port or invitation.address.port)
        invitation = Invitation(address, invitation.token, invitation.fingerprint)
    print(invitation.text())
    return 0
