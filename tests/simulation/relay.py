"""Passes a snapshot's pieces from donor to joiner, as the coordinator's relay does."""

from dataclasses import dataclass, field

from gradnet.protocol.actions import OpenRelay


@dataclass
class _Pipe:
    order: OpenRelay
    pieces: list = field(default_factory=list)
    """`None` is the end of the upload, early or not."""
    upload: object = None
    download: object = None

    def put(self, piece=None):
        self.pieces.append(piece)
        self.flush()

    def flush(self):
        while self.download and self.pieces:
            piece = self.pieces.pop(0)
            self.download.close() if piece is None else self.download.send(piece)


class Relay:
    def __init__(self):
        self._pipes = {}

    def open(self, order):
        self._pipes[order.transfer] = _Pipe(order)

    def end(self, transfer):
        if pipe := self._pipes.pop(transfer, None):
            for stream in filter(None, (pipe.upload, pipe.download)):
                stream.close()

    def accept_upload(self, stream, link, transfer):
        pipe = self._pipes.get(transfer)
        if pipe and pipe.order.donor == link and not pipe.upload:
            pipe.upload = stream
            stream.on_data = stream.on_close = pipe.put
        else:
            stream.close()

    def accept_download(self, stream, link, transfer):
        pipe = self._pipes.get(transfer)
        if pipe and pipe.order.joiner == link and not pipe.download:
            pipe.download = stream
            pipe.flush()
        else:
            stream.close()
