"""The chore that reads an uploaded file into a dataset, as a stream."""

import heapq
import logging
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, repeat
from typing import Any

from django.conf import settings
from django.db import transaction
from django.db.models import Case, Value, When

from machines import wake
from machines.chores import chore
from machines.files import quota, store
from machines.models import StoredFile
from machines.outages import OUTAGES
from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.rows import Example, dump_line, waits
from training import readers
from training.models import Dataset
from training.readers import Limits, Mapping, Reading, Report, UnclearShape
from training.readers.names import listed, plain

logger = logging.getLogger(__name__)
State = Dataset.State
PREVIEW_ROWS, PREVIEW_RECORDS = 5, 1000


def limits() -> Limits:
    return replace(Limits.from_env(), dataset_bytes=settings.MAX_DATASET_BYTES)


def give_up(dataset: Dataset, reason: str) -> None:
    verb = "read this file" if dataset.source_id or dataset.remote else "make this dataset"
    Dataset.objects.filter(pk=dataset.pk).update(
        state=State.FAILED, reason=f"The hub could not {verb}. {reason}"
    )
    wake.owner(dataset.owner_id)


FETCHED_FROM = Case(When(source=None, then=Value("Hugging Face")), default=Value(""))


@chore(
    lambda: Dataset.objects.filter(state=State.IMPORTING, requests_of=None, version=1),
    service=FETCHED_FROM,
    give_up=give_up,
)
def import_dataset(dataset: Dataset) -> None:
    ending: dict[str, Any]
    try:
        ending = read_either_way(dataset, dataset.source or fetch(dataset))
    except UnclearShape as unclear:
        ending = {"state": State.UNCLEAR, "reason": str(unclear)}
    except Refusal as refusal:
        ending = {"state": State.FAILED, "reason": str(refusal)}
    except OUTAGES:  # no fault of the file, so the chore is tried again
        raise
    except Exception as error:  # or one bad file would be tried for ever
        logger.exception("Importing dataset %s failed.", dataset.pk)
        ending = {
            "state": State.FAILED,
            "reason": f"The hub could not read this file ({type(error).__name__}).",
        }
    with transaction.atomic():
        Dataset.objects.filter(pk=dataset.pk).update(columns=dataset.columns, progress=1, **ending)
        wake.owner(dataset.owner_id)


def fetch(dataset: Dataset) -> StoredFile:
    from training.readers import hub

    if not (remote := hub.parse_source(dataset.remote)):
        raise Refusal("A Hugging Face dataset is named as hf:OWNER/NAME, or hf:OWNER/NAME:SPLIT.")
    with store.scratch() as folder:
        path, name = hub.fetch(*remote, folder, limits())
        quota.require(dataset.owner_id, path.stat().st_size)
        with path.open("rb") as file:
            source = store.save(dataset.owner_id, name, iter(lambda: file.read(store.CHUNK_BYTES), b""))
    Dataset.objects.filter(pk=dataset.pk).update(source=source)
    return source


def read_either_way(dataset: Dataset, source: StoredFile) -> dict[str, Any]:
    """A file that cannot be read as examples may be one of prompts, if its first rows have no answers."""
    try:
        return read(dataset, source)
    except Refusal:
        if dataset.mapping.get("prompts"):
            raise
        rows = preview(dataset, mapping_of(dataset).model_copy(update={"prompts": True}), source)[1]
        if isinstance(rows, Refusal) or not all("messages" in row and waits(row["messages"]) for row in rows):
            raise
    dataset.mapping = Mapping(**dataset.mapping).model_dump() | {"prompts": True}
    return read(dataset, source) | {"mapping": dataset.mapping}


def settled(report: Report) -> dict[str, Any]:
    """The state of a dataset that has been read, and needs no confirming."""
    if not report.waiting:
        return {"state": State.READY, "reason": ""}
    which = "Its rows have" if report.waiting == report.kept else f"{report.waiting:,} of its rows have"
    return {"state": State.UNLABELLED, "reason": f"{which} no answer. A teacher can give them (--teacher)."}


def read(dataset: Dataset, source: StoredFile) -> dict[str, Any]:
    quota.require(dataset.owner_id, source.size)
    with store.on_disk(source) as path:
        mapping = Mapping(**dataset.mapping)
        dataset.columns = readers.columns(path, source.name, limits(), mapping)
        reading = Reading(path, source.name, mapping_of(dataset), limits())
        file = store.save(dataset.owner_id, "dataset.jsonl", lines(dataset, reading))
    report = reading.report
    if reading.mapping != mapping:
        columns = listed(filter(None, dataset.usual_mapping.values()))
        report.notes.append(f"The columns that the project remembers were used: {columns}.")
    ending = {"file": file, "report": report.model_dump()} | settled(report)
    if report.needs_confirmation and not dataset.accept_skipped:
        reason = f"{report.read - report.kept:,} of {report.read:,} rows would be left out."
        ending |= {"state": State.UNCONFIRMED, "reason": reason}
    return ending


def mapping_of(dataset: Dataset) -> Mapping:
    """Its own, or else its project's usual one, if the file has those columns."""
    own, usual = Mapping(**dataset.mapping), Mapping(**dataset.usual_mapping).columns
    fits = not own.columns and set(map(plain, usual.values())) <= set(map(plain, dataset.columns))
    return own.model_copy(update=usual) if fits else own


def lines(dataset: Dataset, reading: Reading) -> Iterator[bytes]:
    reported, rows = time.monotonic(), iter(reading)
    while chunk := b"".join(map(dump_line, islice(rows, 16))):
        yield chunk
        time.sleep(0)  # lets a thread that is drawing a page have the interpreter
        if time.monotonic() - reported > 1:
            reported = time.monotonic()
            if not Dataset.objects.filter(pk=dataset.pk).update(progress=reading.fraction):
                raise Refusal("The dataset was deleted.")
            store.require_room(0)
            wake.owner(dataset.owner_id)


def preview(
    dataset: Dataset, mapping: Mapping, source: StoredFile | None = None
) -> tuple[list[str], list[Example] | Refusal]:
    """The columns and the first rows as they would be with this mapping, or why there would be no rows."""
    if not (source := source or dataset.source):
        return [], []
    columns = []
    with store.on_disk(source) as path:
        reading = Reading(path, source.name, mapping, limits())
        reading.most_records = PREVIEW_RECORDS
        try:
            columns = readers.columns(path, source.name, limits(), mapping)
            return columns, list(islice(reading, PREVIEW_ROWS))
        except Refusal as refusal:
            return columns, refusal


def left_out(dataset: Dataset) -> Iterator[bytes]:
    """Every line that was left out, and why. The report holds only the first, so this reads the file."""
    assert dataset.source
    yield f"Lines of {dataset} that were left out:\n".encode()
    with store.on_disk(dataset.source) as path:
        reading = Reading(path, dataset.source.name, mapping_of(dataset), limits())
        reading.every_line = True
        deque(reading, maxlen=0)
    found = heapq.merge(*(zip(bad.lines, repeat(bad.reason)) for bad in reading.report.left_out))
    while chunk := "".join(f"line {line}: {reason}\n" for line, reason in islice(found, 1000)):
        yield chunk.encode()
