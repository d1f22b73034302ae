"""An asking's rows as questions, each with its reply so far. No question is paid for twice."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from django.db.models import Q

from machines.jobs import transitions
from nodeagent.protocol.rows import Message, load_lines, waits
from training.models import Asking, Reply
from training.models.askings import digest

Row = dict[str, Any]
BATCH = 250
SAMPLE = 10
KEPT = ["text", "calls", "problem", "tries", "cost", "seconds"]


@dataclass
class Question:
    row: Row
    reply: Reply  # not saved, and with no tries, until there is one
    failures: int = 0  # of the service, in this run

    @property
    def turns(self) -> list[Message]:
        return turns_of(self.row)


def turns_of(row: Row) -> list[Message]:
    return row.get("messages") or [{"role": "user", "content": row["text"]}]


def rows_of(asking: Asking) -> Iterator[Row]:
    with asking.file.open() as file:
        yield from load_lines(iter(file.readline, b""))


def is_asked(asking: Asking, row: Row) -> bool:
    """A dataset may have some of its answers already."""
    return asking.purpose != Asking.Purpose.LABELLING or waits(turns_of(row))


def sample_of(asking: Asking) -> list[Row]:
    """From all over the file, since files often come sorted."""
    asked = (row for row in rows_of(asking) if is_asked(asking, row))
    return list(islice(asked, 0, None, max(1, asking.size // SAMPLE)))[:SAMPLE]


def of(asking: Asking, rows: Iterable[Row], borrow: bool = False) -> Iterator[Question]:
    """One for each row. With `borrow`, what the owner has paid for elsewhere becomes this asking's too."""
    rows, identity = iter(rows), asking.brief.substance
    while batch := list(islice(rows, BATCH)):
        keys = [digest(identity, turns_of(row), row.get("tools"))[:32] for row in batch]
        found = {reply.key: reply for reply in asking.replies.filter(key__in=keys)}
        if borrow and asking.brief.model.is_pinned:
            found |= borrowed(asking, {key for key in keys if not (key in found and found[key].is_usable)})
        for row, key in zip(batch, keys, strict=True):
            yield Question(row, found.setdefault(key, Reply(asking=asking, key=key)))


def borrowed(asking: Asking, keys: set[str]) -> dict[str, Reply]:
    theirs = Reply.objects.filter(
        ~Q(asking=asking), key__in=keys, problem="", asking__job__owner=asking.job.owner_id
    )
    copies = {each["key"]: Reply(asking=asking, **each) for each in theirs.values("key", *KEPT)}
    if copies:
        with transitions.locked(asking.job_id):
            save(copies.values())
    return copies


def to_ask(asking: Asking) -> Iterator[Question]:
    """Those of this run, settled or not."""
    rows = [] if asking.enough else asking.sample if asking.only_sample else rows_of(asking)
    return of(asking, (row for row in rows if is_asked(asking, row)), borrow=True)


def save(replies: Iterable[Reply]) -> None:
    """Under the job's lock, or a row could arrive while the job is being deleted."""
    fresh = [
        Reply(asking_id=each.asking_id, key=each.key, **{n: getattr(each, n) for n in KEPT})
        for each in replies
    ]
    Reply.objects.bulk_create(
        fresh, update_conflicts=True, unique_fields=["asking", "key"], update_fields=KEPT
    )


def why_unusable(reply: Reply) -> str:
    """As a sentence, with what was said."""
    if reply.problem in Reply.UNANSWERED:
        return reply.text
    said = f" It was: “{' '.join(reply.text.split())[:200]}”" if reply.text else ""
    return f"{reply.get_problem_display().capitalize()}.{said}"
