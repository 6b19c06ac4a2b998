"""The encryption of a stream, once TLS has identified its ends and carried fresh keys to them.

The records have the form and the cipher of TLS 1.3's. They are made here because Python's `ssl`
copies each byte three times more, and is often built on an OpenSSL without the processor's wide AES
instructions. docs/security.md has the format.
"""

import contextlib
import hashlib
import struct
from collections.abc import Iterator, Sequence

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from gradnet.transport.stream import NOWHERE, OnRead, Piece, Stream
from gradnet.transport.workers import LARGE_BYTES, is_large, offload

_RECORD_BYTES = 16 * 1024
"""Longer ones would suit threads better. But a firewall may refuse them, and on a slow link the
wait for a whole one would look like a stall."""
_TAG_BYTES = 16
_HEADER = struct.Struct("!3sH")
_APPLICATION_DATA = b"\x17\x03\x03"  # So that a firewall which looks for TLS still sees it.
_RECORDS_PER_KEY = 2**22  # RFC 8446 allows AES-GCM about five times as many.


class DamagedRecordError(ConnectionError):
    def __init__(self) -> None:
        super().__init__("encrypted bytes were changed on the way")


def _ciphers(key: bytes) -> Iterator[tuple[AESGCM, bytes]]:
    """The cipher and the nonce for each record of one direction."""
    while True:
        cipher = AESGCM(key)
        for number in range(_RECORDS_PER_KEY):
            yield cipher, number.to_bytes(12)
        key = hashlib.sha256(key).digest()


class EncryptedStream(Stream):
    """The plain text of the records on `carrier`. No key may ever serve another stream."""

    def __init__(self, carrier: Stream, sending_key: bytes, receiving_key: bytes) -> None:
        self._carrier = carrier
        self._sending, self._receiving = _ciphers(sending_key), _ciphers(receiving_key)
        self._records = np.empty(4 * LARGE_BYTES, np.uint8).data
        self._start = self._stop = 0  # Of the bytes in `_records` that are yet to be decrypted.
        self._unread = NOWHERE  # The rest of the last record's plain text.
        self._encrypting = self._damaged = False

    @property
    def closed(self) -> bool:
        return self._carrier.closed

    async def read_into(self, view: memoryview) -> int:
        filled = 0

        def on_read(count: int) -> memoryview:
            nonlocal filled
            filled = count
            return NOWHERE

        with contextlib.suppress(ConnectionResetError):
            await self.read_on(view, on_read)
        return filled

    async def read_on(self, view: memoryview, on_read: OnRead) -> None:
        def on_records(count: int) -> memoryview:
            nonlocal view
            self._stop += count
            while view and not is_large(self._backlog(view)):
                if not (count := self._decrypt(view)):
                    return self._room()
                view = on_read(count)
            return NOWHERE

        if self._damaged:
            raise DamagedRecordError
        try:
            while view:
                if count := await offload(self._backlog(view), self._decrypt, view):
                    view = on_read(count)
                else:
                    await self._carrier.read_on(self._room(), on_records)
        except DamagedRecordError:
            self._damaged = True  # Its nonce is used up, so the record could pass for the next one.
            self.abort()
            raise
        finally:
            del view  # An error's traceback may end up in a cycle, which would keep its memory.

    async def write(self, *pieces: Piece) -> None:
        self._encrypting = True
        try:
            records = await offload(sum(map(len, pieces)), self._encrypt, pieces)
        except BaseException:  # Any record after a lost one would be taken for a forgery.
            self.abort()
            raise
        finally:
            self._encrypting = False
        await self._carrier.write(*records)

    def release_caller_memory(self) -> None:
        if self._encrypting:
            self.abort()
        else:  # The records are a copy, but a frozen reader must not keep that for ever.
            self._carrier.release_caller_memory()

    def set_idle(self) -> None:
        self._carrier.set_idle()

    def abort(self) -> None:
        self._carrier.abort()

    def _backlog(self, view: memoryview) -> int:
        """About how many bytes `_decrypt` would give."""
        return min(len(view), self._stop - self._start)

    def _room(self) -> memoryview:
        """Where the next bytes go. Call it when less than a record is left."""
        if self._start:
            left = self._stop - self._start
            self._records[:left] = self._records[self._start : self._stop]
            self._start, self._stop = 0, left
        return self._records[self._stop :]

    def _decrypt(self, view: memoryview) -> int:
        """Fill `view` as far as whole records have come. Raises `DamagedRecordError`."""
        filled, size, plain = 0, len(view), self._unread
        while filled < size and (plain or (plain := self._next_record())):
            count = min(len(plain), size - filled)
            view[filled : filled + count] = plain[:count]
            filled, plain = filled + count, plain[count:]
        self._unread = plain
        return filled

    def _next_record(self) -> memoryview:
        """Its plain text, or nothing while it is incomplete."""
        if (body := self._start + _HEADER.size) > self._stop:
            return NOWHERE
        kind, length = _HEADER.unpack_from(self._records, self._start)
        if kind != _APPLICATION_DATA or not _TAG_BYTES < length <= _RECORD_BYTES + _TAG_BYTES:
            raise DamagedRecordError
        if body + length > self._stop:
            return NOWHERE
        cipher, nonce = next(self._receiving)
        try:
            plain = cipher.decrypt(nonce, self._records[body : body + length], None)
        except InvalidTag:
            raise DamagedRecordError from None
        self._start = body + length
        return memoryview(plain)

    def _encrypt(self, pieces: Sequence[Piece]) -> list[bytes]:
        """Small pieces are joined, as each piece gets records of its own."""
        if len(pieces) > 1 and sum(map(len, pieces)) < 2 * _RECORD_BYTES * len(pieces):
            pieces = [b"".join(pieces)]
        records = []
        for piece in pieces:
            view = memoryview(piece)
            for at in range(0, len(view), _RECORD_BYTES):
                cipher, nonce = next(self._sending)
                body = cipher.encrypt(nonce, view[at : at + _RECORD_BYTES], None)
                records += [_HEADER.pack(_APPLICATION_DATA, len(body)), body]
        return records
