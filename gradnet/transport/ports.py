"""The port of a peer or dedicated reducer, and what the coordinator is told of it."""

import ipaddress
import logging

from gradnet.errors import ConfigError
from gradnet.protocol.fields import Contact
from gradnet.settings.models import NodeConfig
from gradnet.settings.values import Address, is_loopback
from gradnet.transport.server import Server
from gradnet.transport.sockets import descriptor_limit, machine_id

log = logging.getLogger("gradnet.peer")


def automatic_server(config: NodeConfig, own_host: str | None) -> Server | None:
    """The server of `listen="auto"`, or `None` if the peer had better only dial out.

    It binds only `own_host`, the address from which the peer has reached its coordinator without a
    proxy. Beyond loopback that needs a run with credentials: else anyone could get a ticket.
    """
    if not own_host or ipaddress.ip_address(own_host).is_link_local:
        return None
    if not (is_loopback(own_host) or config.token or config.tls_cert):
        return None
    try:
        return Server(Address(own_host, 0), config, config.encrypted, automatic=True)
    except (ConfigError, OSError) as error:
        log.debug("this peer opens no port, and only dials out: %s", error)
        return None


def contact_of(config: NodeConfig, server: Server | None) -> Contact:
    """What to tell the coordinator of a node that has this server, if any."""
    rate = config.bandwidth and config.bandwidth / 8
    if not server:
        return Contact(None, rate, None, machine_id())
    host, port = config.advertise or server.address
    try:
        address = (host.encode("idna").decode(), port or server.address.port)
    except UnicodeError:
        raise ConfigError(f"advertise has no valid host: {host!r}") from None
    contact = Contact(address, rate, server.tls.fingerprint if server.tls else None, machine_id())
    if config.listen != "auto":
        return contact
    # A contributor may hold two streams, and the training needs descriptors of its own.
    room = min(config.max_connections // 2, descriptor_limit() // 4)
    return contact._replace(automatic=True, max_streams=room)
