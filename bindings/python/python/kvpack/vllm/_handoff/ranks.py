"""Which of a peer's tensor-parallel ranks hold what this rank needs. One count divides the other."""

from collections.abc import Iterator
from typing import NamedTuple


class Share(NamedTuple):
    """A piece of an axis that ranks divide among them, such as the heads."""

    peer_rank: int
    theirs: slice  # of that rank's part of the axis
    ours: slice


class Ranks(NamedTuple):
    rank: int
    own_count: int
    peer_count: int

    def of_peer(self) -> range:
        first = self.rank * self.peer_count // self.own_count
        return range(first, first + max(1, self.peer_count // self.own_count))

    def shares(self, theirs: int, ours: int, may_repeat: bool) -> Iterator[Share]:
        """Given the axis's length on a rank of each side. Ranks may repeat a piece that cannot be divided."""
        (fewer, whole), (more, piece) = sorted([(self.peer_count, theirs), (self.own_count, ours)])
        repeats, rest = divmod(more * piece, fewer * whole)
        if rest or whole % piece or (repeats > 1 and not may_repeat):
            raise ValueError(f"its ranks hold {self.peer_count} x {theirs}, not {self.own_count} x {ours}")
        pieces, peer_pieces = ours // piece, theirs // piece
        for at in range(pieces):
            place = (self.rank * pieces + at) * self.peer_count * peer_pieces // (self.own_count * pieces)
            rank, start = place // peer_pieces, place % peer_pieces * piece
            yield Share(rank, slice(start, start + piece), slice(at * piece, (at + 1) * piece))
