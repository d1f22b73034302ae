"""Finds a dataset's rows. It reads the file as it goes, and parses only the lines that may match."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from django.http import Http404

from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.rows import Example, answer_text, content_of
from training.datasets import lifecycle
from training.models import Dataset

FILTERS = {
    "": "All",
    "repeated": "Repeated prompts",
    "corrected": "Corrected",
    "taught": "Answered by a teacher",
    "bad": "Rated bad",
}
TELLING = {"corrected": b'"corrected":true', "taught": b'"by":', "bad": b'"good":false'}
KEY = b'"key":"'


@dataclass(frozen=True)
class Filter:
    search: str = ""  # in any turn, or the row's id
    show: str = ""
    answer: str = ""

    def passes(self, row: Example) -> bool:
        told = {"corrected": "corrected" in row, "taught": "by" in row, "bad": row.get("good") is False}
        if not told.get(self.show, True) or (self.answer and last_answer(row) != self.answer):
            return False
        texts = [*map(answer_text, filter(None, [*row.get("messages", []), row.get("rejected")]))]
        texts = texts or list(map(str, content_of(row).values()))
        return self.search.casefold() in "\n".join(texts).casefold() or self.search == str(row.get("id"))


def last_answer(row: Example) -> str:
    return answer_text(row["messages"][-1]) if "messages" in row else ""


def key_in(line: bytes) -> bytes:
    start = line.rfind(KEY) + len(KEY)
    return line[start : start + 16]


def matching(dataset: Dataset, wanted: Filter) -> Iterator[tuple[int, Example]]:
    counts = Counter(map(key_in, dataset.lines()) if wanted.show == "repeated" else ())
    # A word is spelt in the file as it is typed, whatever JSON does to the rest.
    word = max(filter(str.isalnum, (wanted.search or wanted.answer).casefold().split()), key=len, default="")
    for number, line in enumerate(dataset.lines()):
        if (counts and counts[key_in(line)] < 2) or TELLING.get(wanted.show, b"") not in line:
            continue
        if word in line.decode().casefold() and wanted.passes(row := json.loads(line)):
            yield number, row


def page(dataset: Dataset, wanted: Filter, offset: int, limit: int) -> tuple[list[tuple[int, Example]], int]:
    """Each row with its number, and how many there are in all."""
    lifecycle.require_rows(dataset)
    if wanted.show not in FILTERS:
        raise Refusal(f"The filters are {', '.join(filter(None, FILTERS))}.", field="show")
    if wanted == Filter():
        lines = islice(enumerate(dataset.lines()), offset, offset + limit)
        return [(number, json.loads(line)) for number, line in lines], dataset.findings.kept
    rows, count = [], 0
    for count, found in enumerate(matching(dataset, wanted), 1):
        if offset < count <= offset + limit:
            rows.append(found)
    return rows, count


def row_at(dataset: Dataset, number: int) -> Example:
    if number < dataset.findings.kept and (rows := page(dataset, Filter(), number, 1)[0]):
        return rows[0][1]
    raise Http404(f"{dataset} has no row {number + 1:,}.")


def with_key(dataset: Dataset, key: str) -> Iterator[tuple[int, Example]]:
    return ((n, json.loads(line)) for n, line in enumerate(dataset.lines()) if key_in(line) == key.encode())
