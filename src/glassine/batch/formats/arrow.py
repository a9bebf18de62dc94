"""Parquet and Arrow files."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from glassine.batch.formats.base import TableFile

_BATCH_ROWS = 64
"""Few, because a row may be an image."""
_BUFFER_BYTES = 64 << 10
"""Small, because each column has a buffer of its own."""


class Parquet(TableFile):
    """A Parquet file. It is decoded through a small buffer, because one row group may be the whole file."""

    name = "Parquet"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with pq.ParquetFile(path) as file:
            self.schema = file.schema_arrow
            sizes = [file.metadata.row_group(index).num_rows for index in range(file.num_row_groups)]
        *self.starts, self.rows = accumulate(sizes, initial=0)

    def batches(self, first: int, columns: list[str]) -> Iterator[pa.RecordBatch]:
        """Yield the rows from row group `first` on."""
        with pq.ParquetFile(self.path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
            for group in range(first, file.num_row_groups):
                yield from file.iter_batches(_BATCH_ROWS, [group], columns, use_threads=False)


class ArrowFile(TableFile):
    """Arrow's file format, also called Feather. It is not mapped, because mapped pages would stay resident."""

    name = "Arrow"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with pa.OSFile(str(path)) as file:
            self.schema = pa.ipc.open_file(file).schema
        *self.starts, self.rows = accumulate(map(len, self.batches(0, self.schema.names[:1])), initial=0)

    def batches(self, first: int, columns: list[str]) -> Iterator[pa.RecordBatch]:
        """Yield the record batches from number `first` on."""
        fields = [index for index, name in enumerate(self.schema.names) if name in columns]
        with pa.OSFile(str(self.path)) as file:
            reader = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False))
            yield from map(reader.get_batch, range(first, reader.num_record_batches))


class ArrowStream(TableFile):
    """Arrow's stream format, which Hugging Face's data sets are saved in."""

    name = "Arrow"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with pa.OSFile(str(path)) as file, pa.ipc.open_stream(file) as reader:
            self.schema, self.rows = reader.schema, sum(map(len, reader))

    def batches(self, first: int, columns: list[str]) -> Iterator[pa.RecordBatch]:
        """Yield every record batch."""
        with pa.OSFile(str(self.path)) as file, pa.ipc.open_stream(file) as reader:
            yield from reader
