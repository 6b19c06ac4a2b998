"""The tunnel of docs/machines.md, through a real sshd, in a network namespace."""

import shlex
import subprocess

from tests.security.wire import HOST, invitation_of, make_a_step
from tests.support.pages import sample
from tests.support.processes import program

GATEWAY = "gateway.example.org"


def gateway_in(folder):
    """An ssh configuration under which the gateway is an sshd that ssh itself starts."""
    for key in ("host", "user"):
        words = [program("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", folder / key]
        subprocess.run(words, check=True)
    (folder / "known").write_text(f"{GATEWAY} {(folder / 'host.pub').read_text()}")
    (folder / "sshd_config").write_text(
        f"HostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\nStrictModes no\n"
        "GatewayPorts clientspecified\n"
    )
    # As root, sshd would want to change its user, which a user namespace doesn't allow.
    as_nobody = f"{program('unshare')} --map-user=nobody --map-group=65534"
    (folder / "config").write_text(
        f"User nobody\nIdentityFile {folder}/user\nIdentityAgent none\nBatchMode yes\n"
        f"UserKnownHostsFile {folder}/known\n"
        f"ProxyCommand {as_nobody} {program('sshd')} -i -f {folder}/sshd_config\n"
    )
    return folder / "config"


def test_a_friend_joins_through_the_tunnel_and_outlasts_its_break(network, tmp_path):
    serve, tunnel = map(shlex.split, sample("machines", "ssh -N").text.splitlines())
    hub = network.gradnet(*(word.replace(GATEWAY, HOST) for word in serve[1:]))
    invitation = invitation_of(hub)
    assert invitation.startswith(f"gradnet://{HOST}:7800/")
    assert "listening on https://127.0.0.1:7700" in hub.stdout  # So there is no other way in.
    friend = network.peer(coordinator=invitation)
    friend.expect("no coordinator at .* waiting")
    ssh = [program(tunnel[0]), "-F", gateway_in(tmp_path), *tunnel[1:]]
    first = network.run(*ssh)
    make_a_step([friend])
    first.stop()
    network.run(*ssh)
    friend.tell()
    friend.expect(r"(?s)42\.0.*42\.0")

    # To the coordinator a stranger at the gateway is on loopback, and may not watch even so.
    stranger = network.run(program("curl"), "--silent", f"http://{HOST}:7800/stats")
    stranger.expect("it is encrypted")
    stranger = network.run(program("curl"), "--silent", "--insecure", f"https://{HOST}:7800/stats")
    stranger.expect("the token is missing or wrong")
