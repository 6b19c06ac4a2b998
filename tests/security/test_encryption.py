"""The records in which a stream's bytes travel, and the keys that TLS carries for them."""

import asyncio
import contextlib
import hashlib
import random
import socket
import ssl

import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from gradnet.transport import encrypted, memory_offer
from gradnet.transport.encrypted import DamagedRecordError, EncryptedStream
from gradnet.transport.tcp_stream import TcpStream

pytestmark = pytest.mark.usefixtures("either_loop")

KEY, OTHER_KEY = bytes(range(32)), bytes(range(32, 64))
RECORD = 16 * 1024


def record(text, number, key=KEY):
    """As docs/security.md describes it."""
    cipher = Cipher(algorithms.AES(key), modes.GCM(number.to_bytes(12, "big"))).encryptor()
    body = cipher.update(text) + cipher.finalize() + cipher.tag
    return b"\x17\x03\x03" + len(body).to_bytes(2, "big") + body


@pytest.fixture
async def ends():
    """Two bare streams, which are connected to each other."""
    loop = asyncio.get_running_loop()
    pair = [(await loop.create_connection(TcpStream, sock=end))[1] for end in socket.socketpair()]
    yield pair
    for end in pair:
        end.abort()


async def test_records_have_the_documented_form_and_keys_change(ends, monkeypatch):
    monkeypatch.setattr(encrypted, "_RECORDS_PER_KEY", 2)
    text = random.Random(0).randbytes(2 * RECORD + 5)
    await EncryptedStream(ends[0], KEY, OTHER_KEY).write(text)
    expected = record(text[:RECORD], 0) + record(text[RECORD:-5], 1)
    expected += record(text[-5:], 0, hashlib.sha256(KEY).digest())
    assert await ends[1].read_exactly(len(expected)) == expected


@pytest.mark.parametrize("seed", range(4))
async def test_bytes_arrive_however_writes_and_reads_are_cut(ends, seed):
    chance = random.Random(seed)
    a, b = EncryptedStream(ends[0], KEY, OTHER_KEY), EncryptedStream(ends[1], OTHER_KEY, KEY)

    def size():
        return chance.choice([0, 1, 25, RECORD - 1, RECORD, RECORD + 1, 70_000, 1_200_000])

    async def write(stream, writes):
        for pieces in writes:
            await stream.write(*pieces)

    async def read(stream, expected):
        got = b""
        while missing := len(expected) - len(got):
            got += await stream.read_exactly(min(missing, size()))
        assert got == expected

    async def one_way(source, sink):
        writes = [[chance.randbytes(size()) for _ in range(chance.randint(1, 4))] for _ in range(8)]
        await asyncio.gather(write(source, writes), read(sink, b"".join(map(b"".join, writes))))

    await asyncio.gather(one_way(a, b), one_way(b, a))


def flipped(data, at):
    changed = bytearray(data)
    changed[at] ^= 1
    return bytes(changed)


SECOND, THIRD = record(b"second", 1), record(b"third!", 2)
FORGERIES = {
    "kind": flipped(SECOND, 0),
    "length": flipped(SECOND, 4),
    "too long": SECOND[:3] + b"\xff\xff",
    "empty": record(b"", 1),
    "text": flipped(SECOND, 5),
    "tag": flipped(SECOND, -1),
    "repeated": record(b"first!", 0),
    "left out": b"",
    "sent back": record(b"second", 1, OTHER_KEY),
}


@pytest.mark.parametrize("forgery", FORGERIES)
async def test_a_changed_record_ends_the_stream_and_none_of_it_is_handed_out(ends, forgery):
    stream, room = EncryptedStream(ends[1], OTHER_KEY, KEY), bytearray(6)
    await ends[0].write(record(b"first!", 0), FORGERIES[forgery], THIRD)
    assert await stream.read_exactly(6) == b"first!"
    for _ in range(2):
        with pytest.raises(DamagedRecordError):
            await stream.fill(memoryview(room))
    assert not any(room)
    assert not await ends[0].read_into(memoryview(room))


@pytest.fixture
def keys(monkeypatch):
    """The sending and receiving key of each end of a stream. No stream uses shared memory."""
    pairs, init = [], EncryptedStream.__init__

    def note(stream, carrier, *both):
        pairs.append(both)
        init(stream, carrier, *both)

    monkeypatch.setattr(EncryptedStream, "__init__", note)
    monkeypatch.setattr(memory_offer, "_MAX_RINGS", 0)
    return pairs


async def test_each_direction_of_each_stream_has_a_key_of_its_own(pinned, keys):
    site = await pinned()
    await site.join("abc")
    await site.step()
    assert len(keys) >= 12
    assert {len(key) for pair in keys for key in pair} == {32}
    assert len({sending for sending, _ in keys}) == len(keys)
    assert site.hub.stats()["retries"] == 0


async def test_a_stream_stays_in_tls_through_a_proxy_that_encrypts_anew(site, authority, keys):
    certificate, seen, tasks = authority.issue(), bytearray(), []
    site = await site(token="a-secret-of-this-run", **certificate)
    outer = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    outer.load_cert_chain(*certificate.values())
    inner = ssl.create_default_context(cafile=authority.path)

    async def pump(reader, writer):
        with contextlib.suppress(OSError):
            while data := await reader.read(2**16):
                seen.extend(data)
                writer.write(data)
        writer.transport.abort()

    async def serve(reader, writer):
        far_reader, far_writer = await asyncio.open_connection(*site.hub.server.address, ssl=inner)
        tasks.append(asyncio.gather(pump(reader, far_writer), pump(far_reader, writer)))

    with contextlib.closing(await asyncio.start_server(serve, "127.0.0.1", 0, ssl=outer)) as proxy:
        url = f"https://127.0.0.1:{proxy.sockets[0].getsockname()[1]}"
        peers = await site.join("ab", url=url, listen=None, tls_ca=authority.path)
        await site.step()
        for peer in peers:
            await peer.close()
        await asyncio.gather(*tasks)
    assert b"Gradnet-Session" in seen
    assert b"Gradnet-Keys" not in seen
    assert not keys
    assert site.hub.stats()["retries"] == 0
