"""A file's bytes and text, whatever its compression and encoding."""

import codecs
import gzip
import io
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, cast

from gradnet.errors import DataError

# UTF-32 comes first, as its little-endian mark begins with that of UTF-16.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_FOREIGN = {
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"PAR1\x15": "a Parquet file",
    b"\x89HDF": "an HDF5 file",
    b"\x93NUMPY": "a single .npy array",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh91AY": "compressed with bzip2",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard",
}


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "backslashreplace"), error.end


# Bytes that aren't UTF-8 are read as Windows-1252, so a file may even mix the two encodings.
_FALLBACK = "gradnet-windows-1252"
codecs.register_error(_FALLBACK, _as_windows_1252)


def unsupported(source: str, kind: str) -> DataError:
    return DataError(f"{source} is {kind}; save the table as CSV, TSV or .npz")


class DataFile:
    """A file that can be opened many times. To allow that, a pipe's content is held in memory."""

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._path = path
        self._piped = None if path.is_file() else path.read_bytes()

    @contextmanager
    def binary(self) -> Iterator[IO[bytes]]:
        with ExitStack() as stack:
            stream: IO[bytes] = stack.enter_context(
                self._path.open("rb") if self._piped is None else io.BytesIO(self._piped)
            )
            compressed = stream.read(2) == b"\x1f\x8b"
            stream.seek(0)
            yield cast(IO[bytes], stack.enter_context(gzip.open(stream))) if compressed else stream

    def start(self) -> bytes:
        with self.binary() as stream:
            return stream.read(4096)

    @contextmanager
    def text(self) -> Iterator[IO[str]]:
        encoding = self._encoding()
        errors = _FALLBACK if encoding == "utf-8-sig" else "strict"
        with self.binary() as stream, io.TextIOWrapper(stream, encoding, errors) as text:
            yield text

    def _encoding(self) -> str:
        start = self.start()
        for mark, encoding in _MARKS.items():
            if start.startswith(mark):
                return encoding
        for magic, kind in _FOREIGN.items():
            if start.startswith(magic):
                raise unsupported(self.name, kind)
        if 0 not in start:
            return "utf-8-sig"
        # Digits and delimiters have a high byte of zero in UTF-16, whatever the language.
        even, odd = start[::2].count(0), start[1::2].count(0)
        if max(even, odd) > max(len(start) / 16, 4 * min(even, odd)):
            return "utf-16-be" if even > odd else "utf-16-le"
        raise unsupported(self.name, "not text")
