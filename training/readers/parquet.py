"""Parquet. A row's line is its position, counted from 1."""

import datetime
import decimal
import json
import math
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from nodeagent.protocol.errors import Refusal

from .json_values import Number
from .limits import Limits
from .names import listed
from .records import Records
from .source import Source

BATCH = 32  # small, because a few bytes of dictionary can stand for rows of the greatest size
MEASURE_AFTER = 1 << 20


@contextmanager
def _readable() -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise Refusal("The Parquet file is damaged or cut short. Download or export it again.") from error


def _open(file: IO[bytes] | Path, limits: Limits) -> pq.ParquetFile:
    table = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    groups = map(table.metadata.row_group, range(table.num_row_groups))
    least = max(sum(group.total_byte_size for group in groups), 4 * table.metadata.num_rows)
    limits.check_dataset(least, unpacked=True)
    return table


def records(source: Source) -> Records:
    with _readable():
        file = source.seekable()
        table = _open(file, source.limits)
        labels = _class_names(table.schema_arrow)
        if labels:
            source.notes.add(f"The class numbers in {listed(labels)} were replaced by their names.")
        line = size = 0
        for batch in table.iter_batches(BATCH, use_threads=False):
            if size <= MEASURE_AFTER < (size := size + batch.nbytes):
                _measure(_open(file, source.limits), source.limits, size // (line + len(batch)))
            source.limits.check_dataset(size, unpacked=True)
            if batch.nbytes > source.limits.row_bytes:
                for index in range(len(batch)):
                    if batch.slice(index, 1).nbytes > source.limits.row_bytes:
                        raise source.limits.row_too_large(line + index + 1)
            for row in batch.to_pylist():
                line += 1
                source.counted = line / table.metadata.num_rows
                record = {name: _as_json(value, source.limits, line, 1) for name, value in row.items()}
                yield line, record | {name: names.get(record[name]) for name, names in labels.items()}


def _measure(table: pq.ParquetFile, limits: Limits, row_size: int) -> None:
    """The footer's sizes leave out what dictionaries save. Only decoding tells, and a preview needs none."""
    size = 0
    for batch in table.iter_batches(min(1024, BATCH + MEASURE_AFTER // max(row_size, 1)), use_threads=False):
        size += batch.nbytes
        limits.check_dataset(size, unpacked=True)


def _as_json(value: Any, limits: Limits, line: int, depth: int) -> Any:
    if isinstance(value, dict | list | tuple) and depth >= limits.nesting:
        raise limits.too_deep(line)
    if isinstance(value, dict):  # Arrow gives each struct the fields of all the others, as nulls
        return {k: _as_json(v, limits, line, depth + 1) for k, v in value.items() if v is not None}
    if isinstance(value, list | tuple):
        return [_as_json(item, limits, line, depth + 1) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, decimal.Decimal):
        return Number(str(value))
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta | uuid.UUID):
        return str(value)
    return value


def _class_names(schema: pa.Schema) -> dict[str, dict[int, str]]:
    """Hugging Face stores a class as a number, and its name in the schema."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {
            column: dict(enumerate(feature["names"]))
            for column, feature in features.items()
            if "names" in feature and pa.types.is_integer(schema.field(column).type)
        }
    except (TypeError, KeyError, ValueError, AttributeError):
        return {}


def join(shards: list[Path], target: Path, limits: Limits) -> None:
    with _readable():
        schema, size = _open(shards[0], limits).schema_arrow, 0
        with pq.ParquetWriter(target, schema) as writer:
            for shard in shards:
                table = _open(shard, limits)
                if table.schema_arrow != schema:
                    raise Refusal(
                        "The files of this split have different columns. Download one and use that."
                    )
                for batch in table.iter_batches(256, use_threads=False):
                    size += batch.nbytes
                    limits.check_dataset(size, unpacked=True)
                    writer.write_batch(batch)
