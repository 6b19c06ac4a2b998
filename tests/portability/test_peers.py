"""Real peers, in processes that lack what macOS or Windows lacks."""

import re
import signal
import textwrap

import pytest

from tests.support import http
from tests.support.group import INLINE, STREAMED
from tests.support.waiting import until

_NARROW = ("--listen=127.0.0.1:0", "--start-peers=2", "--bandwidth=1Mbit")
_COMMAND = "from gradnet.cli.main import main; sys.exit(main(sys.argv[1:]))"


@pytest.fixture(params=["darwin", "win32"])
def foreign(request, script):
    """As `script`, on that system. A text file must be opened with an encoding."""
    start = f"""
        import sys, warnings
        from tests.portability.systems import imitate
        imitate({request.param!r})
        warnings.filterwarnings("error", category=EncodingWarning, module="gradnet")
    """
    return lambda source, *argv: script(
        textwrap.dedent(start) + textwrap.dedent(source),
        *argv,
        env={"PYTHONWARNDEFAULTENCODING": "1", "PYTHONFAULTHANDLER": "1"},
    )


@pytest.mark.parametrize("tls", [False, True], ids=["plain", "tls"])
def test_two_peers_reduce_for_each_other_and_agree(foreign, command, tls):
    hub = command("coordinator", *_NARROW, *["--tls-self-signed"] * tls)
    url = hub.expect(r"listening on (\S+)")[1]
    pin = hub.expect(r"fingerprint (\S+)")[1] if tls else ""
    source = f"""
        import numpy as np, gradnet
        url, pin, name, value = sys.argv[1:]
        ramp = np.arange({4 * STREAMED}, dtype=np.float32)
        with gradnet.connect(
            url, name=name, tls_fingerprint=pin or None, listen="127.0.0.1:0", bandwidth="10Gbit"
        ) as peer:
            print(peer.listen_url)
            for step in range(5):
                result = peer.aggregate(ramp + (float(value) + step))
                assert np.array_equal(result.gradients, ramp + (2 + step))
            print("digest", result.digest)
            input()
    """
    peers = [foreign(source, url, pin, *each) for each in (("a", 1), ("b", 3))]
    assert len({peer.expect(r"digest (\w+)")[1] for peer in peers}) == 1
    assert http.get(url + "/stats")["retries"] == 0
    for peer in peers:
        assert http.get(peer.stdout.split()[0] + "/stats")["shares_reduced"]
    for peer in peers:
        peer.tell()
    assert [(peer.wait(), peer.complaints) for peer in peers] == [(0, "")] * 2


@pytest.mark.parametrize("size", [INLINE, STREAMED], ids=["inline", "streamed"])
def test_a_peer_works_on_the_callers_own_loop(foreign, coordinator, size):
    source = f"""
        import asyncio, numpy as np, gradnet
        from gradnet.transport.loop import _unless_already_reset

        async def main():
            # asyncio's own complaint about a reset connection is the caller's to silence.
            asyncio.get_running_loop().set_exception_handler(_unless_already_reset)
            async with gradnet.connect_async(sys.argv[1]) as peer:
                for step in range(3):
                    result = await peer.aggregate(np.full({size}, step, np.float32))
                    print(result.gradients.mean())

        asyncio.run(main())
    """
    peer = foreign(source, coordinator().url)
    assert (peer.wait(), peer.stdout.split(), peer.complaints) == (0, ["0.0", "1.0", "2.0"], "")


def test_a_peer_leaves_the_programs_signal_wakeup_alone(foreign, coordinator):
    source = """
        import signal, gradnet
        with gradnet.connect(sys.argv[1]):
            print(signal.set_wakeup_fd(-1))
    """
    peer = foreign(source, coordinator().url)
    assert (peer.wait(), peer.stdout, peer.complaints) == (0, "-1\n", "")


def test_the_commands_train_save_and_stop_on_ctrl_c(foreign, tmp_path):
    hub = foreign(_COMMAND, "coordinator", "--listen=127.0.0.1:0", f"--state-dir={tmp_path}/run")
    url = hub.expect(r"listening on (\S+)")[1]
    first = foreign(_COMMAND, "peer", url, "--epochs=2", f"--out={tmp_path}/out")
    assert first.wait() == 0, first.stderr
    assert float(re.search(r"accuracy ([\d.]+)%", first.stdout)[1]) > 50
    assert (tmp_path / "out/model.safetensors").exists()
    for route in ("/", "/metrics", "/history"):
        assert http.get(url + route)
    second = foreign(_COMMAND, "peer", url, "--name=second", "--epochs=100000")
    second.expect(r"step \d+, epoch")
    second.signal(signal.SIGINT)
    assert second.wait() == 130
    until(lambda: ("second", "left") in [(p["name"], p["state"]) for p in http.get(url + "/peers")])
    hub.signal(signal.SIGINT)
    hub.wait()
    assert "Traceback" not in hub.stderr + first.stderr + second.stderr
