"""A peer that says that it has several ranks, as the first rank of a site does."""

from dataclasses import replace

from gradnet.peer.arguments import check_connect
from gradnet.peer.blocking import Peer
from gradnet.peer.options import peer_config


def peer_with_ranks(url, name, ranks):
    arguments = check_connect(peer_config(url, name=name))
    return Peer(arguments._replace(hello=replace(arguments.hello, ranks=ranks)))
