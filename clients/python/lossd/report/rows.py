"""What a report is made from: a model's losses, and the sources of its row tables."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import pyarrow as pa

from lossd.errors import InvalidArgument
from lossd.report.inference import Finish, square_root
from lossd.report.predictions import MEASURES

__all__ = ["Loss", "Rows", "Source", "shared_losses", "square_root"]

_READ_ROWS = 1 << 16


@dataclass(frozen=True)
class Loss:
    """`definition` has the catalogue's name under "loss", and the options. `finish` is the last step."""

    name: str
    definition: Mapping[str, Any] = field(default_factory=dict)
    finish: Finish | None = None

    @property
    def measure(self) -> str | None:
        """The measure that this is, or None for a sum of terms."""
        kind = self.definition.get("loss", self.name)
        return kind if kind in MEASURES else None


@dataclass(frozen=True)
class Source:
    """Row tables that can be read. `read` takes some of the `columns`, and may give fewer or more."""

    rows: int
    columns: Collection[str]
    read: Callable[[list[str]], Iterable[pa.Table | pa.RecordBatch]]

    @classmethod
    def of_table(cls, table: pa.Table) -> Self:
        return cls(table.num_rows, table.schema.names, lambda names: [table])

    @classmethod
    def of_parquet(cls, file: Any) -> Self:
        """A path is opened again for reading, so that thousands of sources hold no descriptors."""
        import pyarrow.parquet as pq

        metadata = pq.read_metadata(file)

        def read(names: list[str]) -> Iterator[pa.RecordBatch]:
            with pq.ParquetFile(file, metadata=metadata, pre_buffer=False) as opened:
                yield from opened.iter_batches(_READ_ROWS, columns=names, use_threads=False)

        return cls(metadata.num_rows, metadata.schema.names, read)


@dataclass(frozen=True)
class Rows:
    """One model's rows. Of two copies of an id the later wins, unless `unique` makes that an error."""

    name: str
    losses: Sequence[Loss]
    sources: Sequence[Source]
    unique: bool = False

    @property
    def count(self) -> int:
        """With every copy."""
        return sum(source.rows for source in self.sources)

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for source in self.sources for name in source.columns))


def shared_losses(run: Rows, baseline: Rows | None) -> list[Loss]:
    """The losses that a report can give, in the run's order."""
    if baseline is None:
        return list(run.losses)
    theirs = {loss.name: loss for loss in baseline.losses}
    shared = [loss for loss in run.losses if loss.name in theirs]
    if not shared:
        ours = ", ".join(loss.name for loss in run.losses)
        names = f"{run.name!r} has {ours}, and {baseline.name!r} has {', '.join(theirs)}"
        raise InvalidArgument(f"the run and its baseline share no loss: {names}", "baseline")
    for loss in shared:
        if loss.definition != (other := theirs[loss.name].definition):
            both = f"{dict(loss.definition)} in {run.name!r}, but {dict(other)} in {baseline.name!r}"
            raise InvalidArgument(f"the loss {loss.name!r} cannot be compared: it is {both}", "baseline")
    return shared
