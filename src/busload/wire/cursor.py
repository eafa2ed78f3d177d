"""A reader's place in a stream, which proves what it has seen.

Redis can lose a stream's last events, and a worker then writes others under the same numbers. So a reader
keeps a checksum of what it has had, and reads that again whenever another worker takes over.
"""

from dataclasses import replace

from busload.errors import RequestFailed
from busload.wire.results import Offset, Snapshot


class Cursor:
    """Passes on the events that follow those `seen`, or raises if the stream no longer begins with those.

    A plain number proves nothing, so it is believed only up to the stream's seam.
    """

    def __init__(self, seen: int = 0) -> None:
        self.offset = Offset()  # from which to read next
        self._seen = seen
        self._writer: tuple[str, int] | None = None

    def advance(self, snapshot: Snapshot) -> Snapshot:
        """A snapshot that was read from `offset`, with only its new events, and their `offsets`."""
        writer, self._writer = self._writer, snapshot.writer
        if self.offset and writer != snapshot.writer:
            self.offset = Offset()
            return replace(snapshot, status="running", stored=None, events=[], look_again_in=0)
        if not (isinstance(self._seen, Offset) or snapshot.is_before_seam(self._seen)):
            raise interrupted(snapshot.id)
        events, offsets = [], []
        for event in snapshot.events:
            self.offset = self.offset.after(event)
            if self.offset < self._seen:
                continue
            if self.offset > self._seen:
                events.append(event)
                offsets.append(int(self.offset) if snapshot.is_before_seam(self.offset) else self.offset)
            elif isinstance(self._seen, Offset) and self._seen.checksum != self.offset.checksum:
                raise interrupted(snapshot.id)
            self._seen = self.offset
        if snapshot.final and snapshot.stored and self.offset < self._seen:
            raise interrupted(snapshot.id)
        snapshot.events, snapshot.offsets = events, offsets
        return snapshot


def interrupted(request_id: str) -> RequestFailed:
    return RequestFailed(
        f"the stream of request {request_id} may not begin with what you have read, as when Redis loses its "
        "last events and they are generated again; discard that, and read it from the start or ask again",
        code="stream_interrupted",
    )
