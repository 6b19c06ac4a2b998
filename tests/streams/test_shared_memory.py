"""Processes of one machine exchange through shared memory, and fall back on TCP without a word."""

import asyncio
import contextlib
import mmap
import os
import signal
import socket
import sys
from pathlib import Path

import pytest

from gradnet.transport import memory_offer, ring
from tests.support.group import assert_mean, assert_one_answer, noise, step
from tests.support.relay import Relay
from tests.support.waiting import until_async

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux shares memory")

SIZE = 3 * ring.RING_BYTES // 4 + 1001
"""So many float32 values go round a ring three times, and end in the middle of a block."""
GRADIENTS = [noise(SIZE, seed) for seed in range(2)]
PEER = """
    import os, signal, socket, sys, numpy, gradnet
    from gradnet.transport.memory_stream import MemoryStream

    url, size, fate = sys.argv[1:]
    write, written = MemoryStream.write, 0

    async def write_until_half(stream, *pieces):
        global written
        await write(stream, *pieces)
        before, written = written, written + sum(map(len, pieces))
        if before < 2 * int(size) <= written and fate.startswith("SIG"):
            room = stream._outgoing._memory
            os.kill(os.getpid(), getattr(signal, fate))
            room[:] = 0xFF  # NaN, all over the ring of the attempt that was dropped.
            print("scribbled")

    def listen_as_nobody(sock, backlog, listen=socket.socket.listen):
        os.seteuid(65534)
        listen(sock, backlog)
        os.seteuid(0)

    MemoryStream.write = write_until_half
    if fate == "other user":  # Only for this call: that user might not be able to import anything.
        socket.socket.listen = listen_as_nobody
    with gradnet.connect(url, name="odd", listen=None) as peer:
        print("joined")
        total = peer.aggregate(numpy.ones(int(size), numpy.float32)).gradients.sum()
        if fate == "fork":
            if not os.fork():
                print("child has", open("/proc/self/maps").read().count("memfd:gradnet"))
                sys.exit()
            os.wait()  # Else the two lines could be mixed up.
        print("sum", int(total), "written", written)
        sys.stdin.readline()
"""


def rings_of(pid="self"):
    """The inodes of the rings that a process has mapped."""
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "memfd:gradnet" in line}


@pytest.mark.parametrize("compression", ["none", "int8"])
@pytest.mark.parametrize("listen", [None, "127.0.0.1:0"], ids=["star", "sharded"])
async def test_results_are_those_of_tcp_and_are_private(
    coordinator, join, monkeypatch, compression, listen
):
    async def two_steps():
        before, hub = rings_of(), coordinator(compression=compression)
        peers = [await join(hub.url, name, listen=listen) for name in "ab"]
        await step(peers, GRADIENTS, [1, 3])
        results = await step(peers, GRADIENTS, [1, 3])
        assert hub.stats()["retries"] == 0
        return results, rings_of() - before

    (ours, other), rings = await two_steps()
    monkeypatch.delattr(os, "memfd_create")
    on_tcp, no_rings = await two_steps()
    assert rings
    assert not no_rings
    other.gradients[:] = 0
    assert {each.gradients.tobytes() for each in on_tcp} == {ours.gradients.tobytes()}
    if compression == "none":
        assert_mean(ours, GRADIENTS, [1, 3])


async def test_a_connection_through_a_relay_stays_on_tcp(coordinator, join, stopped_later):
    link, before = stopped_later(Relay(coordinator().url, upgrades=True)), rings_of()
    assert_mean(
        await (await join(link.url, "a", listen=None)).aggregate(GRADIENTS[0]), GRADIENTS[:1]
    )
    assert any(memory_offer.HEADER.encode() in head for head in link.requests)
    assert rings_of() <= before


@pytest.mark.parametrize("call", ["memfd_create", "posix_fallocate"], ids=["dialled", "dialler"])
async def test_an_end_without_memory_stays_on_tcp(group, monkeypatch, call):
    def refuse(*arguments):
        raise OSError("no memory")

    monkeypatch.setattr(os, call, refuse)
    before = rings_of()
    hub, *peers = await group("ab")
    assert_mean((await step(peers, GRADIENTS))[0], GRADIENTS)
    assert hub.stats()["retries"] == 0
    assert rings_of() <= before


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid(), reason="only root can change its user")
@pytest.mark.slow
def test_another_user_stays_on_tcp(coordinator, script):
    peer = script(PEER, coordinator().url, SIZE, "other user")
    peer.expect(f"sum {SIZE} written 0")


def test_a_forked_child_has_no_ring(coordinator, script):
    peer = script(PEER, coordinator().url, SIZE, "fork")
    peer.expect("child has 0")
    assert len(rings_of(peer.pid)) == 2


@pytest.mark.parametrize("fate", ["SIGKILL", pytest.param("SIGSTOP", marks=pytest.mark.slow)])
async def test_a_peer_lost_in_mid_upload_spoils_nothing_and_leaves_nothing(group, script, fate):
    hub, *peers = await group("ab", timeout=0.5 if fate == "SIGSTOP" else 60, min_peers=2)
    before, odd = rings_of(), script(PEER, hub.url, SIZE, fate)
    await until_async(lambda: "joined" in odd.stdout)
    await until_async(lambda: hub.get("/steps"))
    results = await step(peers, GRADIENTS)
    assert hub.stats()["retries"] >= 1
    if fate == "SIGSTOP":
        its_rings = rings_of(odd.pid)
        await until_async(lambda: its_rings and not its_rings & rings_of())
        odd.signal(signal.SIGCONT)
        await until_async(lambda: "scribbled" in odd.stdout)
    assert_one_answer(results)
    assert_mean(results[0], GRADIENTS)
    odd.stop()
    await asyncio.gather(*(peer.close() for peer in peers))
    await until_async(lambda: rings_of() <= before)


def test_a_dialler_can_neither_resize_its_rings_nor_write_to_the_result():
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        dialler = stack.enter_context(socket.create_connection(server.getsockname()))
        dialled = stack.enter_context(server.accept()[0])
        offer = stack.enter_context(memory_offer.offer(dialler))
        assert memory_offer.pass_rings(dialled, "another secret") is None
        rings = memory_offer.pass_rings(dialled, offer.secret)
        link = stack.enter_context(offer.listener.accept()[0])
        down, up = files = socket.recv_fds(link, 100, 2)[1]
        for file in files:
            stack.callback(os.close, file)
            for size in (0, 2 * ring.RING_BYTES):
                with pytest.raises(PermissionError):
                    os.ftruncate(file, size)
        with pytest.raises(PermissionError):
            mmap.mmap(down, ring.RING_BYTES)
        with pytest.raises(PermissionError):
            os.write(down, b"x")
        os.write(up, b"x")
        rings.incoming.stop = 1
        assert rings.incoming.content().tobytes() == b"x"
