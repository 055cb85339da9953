"""Which terms may be computed apart, and which calls together."""

from collections.abc import Iterator
from typing import NamedTuple

SMALL = 1 << 15  # the work of a call that may share a batch


class Block(NamedTuple):
    """A part of the grid of terms: whole rows, or a stretch of one. So its terms are consecutive."""

    rows: slice
    inner: slice

    @property
    def terms(self) -> int:
        return (self.rows.stop - self.rows.start) * (self.inner.stop - self.inner.start)


class Partition(NamedTuple):
    rows: int
    inner: int
    independent: bool  # no term reads another's inputs
    joinable: bool  # it may share a batch with other calls

    def first_term(self, block: Block) -> int:
        return block.rows.start * self.inner + block.inner.start

    def blocks(self, terms: int, within: slice | None = None, tile: int = 0) -> Iterator[Block]:
        """The grid, or those rows of it, in order and in blocks of about that many terms.

        Terms that interact stay in one block. What does not fill a tile is a block of its own.
        """
        start, stop = (within.start, within.stop) if within else (0, self.rows)
        inner, terms = self.inner, max(terms, 1) if self.independent else self.rows * self.inner
        if terms < inner:
            for row in range(start, stop):
                for at in range(0, inner, terms):
                    yield Block(slice(row, row + 1), slice(at, min(at + terms, inner)))
            return
        step, edge = terms // inner, stop
        if tile and inner == 1 and step >= tile:
            step, edge = step - step % tile, stop - (stop - start) % tile
        for first, last in (start, edge), (edge, stop):
            for at in range(first, last, step):
                yield Block(slice(at, min(at + step, last)), slice(0, inner))
