"""Turns what has been served into kept requests, within the owner's quota, and deletes them."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property, partial
from typing import Any

from django.db import transaction
from django.db.models import F, Min, QuerySet, Sum

from machines.files import quota, reserve
from nodeagent.protocol import scorers
from nodeagent.protocol.calls import Call
from nodeagent.protocol.rows import Message, answer_text, apart
from training.models import Dataset, Forgotten, KeptRequest, Project, Serving
from training.models.askings import digest
from training.models.requests import UNRANKED
from training.readers.conversations import Row, messages_of, tools_of
from training.readers.limits import Limits
from training.readers.records import BadRow, Notes
from training.readers.secrets import has_secret
from training.requests.masking import masked

Json = dict[str, Any]
MOST_BYTES = 2**20
ROW_BYTES = 400  # its other columns, and its indexes
SLICE = 2000
LATER = ["teacher", "teacher_answer", "round", "adapter_answer", "confidence", "agrees", "rank", "drawn"]


@dataclass
class Served:
    """An answer is an assistant's message as OpenAI writes it, and is none if it was cut off."""

    body: Json
    at: datetime
    token: int | None = None
    uid: str = ""
    by_teacher: bool = False
    teacher: str = ""
    teacher_said: Json | None = None
    round: int | None = None
    adapter_said: Json | None = None
    confidence: float | None = None
    drawn: bool = False
    check: str = ""  # the basis of the threshold that it is a random check of
    kept: int | None = None  # its row

    @cached_property
    def question(self) -> Json | None:
        """None for what no student could be asked, such as a picture."""
        try:
            row = Row(1, Notes(), Limits())
            messages, tools = (
                messages_of(self.body.get("messages"), row),
                tools_of(self.body.get("tools") or [], row),
            )
        except (BadRow, RecursionError):
            return None
        offered = {"tools": tools} if tools and self.body.get("tool_choice") != "none" else {}
        return {"messages": messages} | offered if messages else None

    def agrees(self, scorer: str) -> bool | None:
        """By the exam's scorer, if that tells right from wrong."""
        if self.confidence is None or not (theirs := turn_of(self.teacher_said)):
            return None
        if not (mine := turn_of(self.adapter_said)):
            return False
        if scorer not in scorers.RIGHT_OR_WRONG:
            scorer = scorers.pick([{"messages": [], "references": [theirs]}])
        compare = scorers.SCORERS[scorer if scorer in scorers.RIGHT_OR_WRONG else "exact"].compare
        assert compare
        return compare(said(mine), said(theirs)) == 1


def said(turn: Message) -> scorers.Said:
    return scorers.Said(answer_text(turn), [Call(**call["function"]) for call in turn.get("tool_calls", [])])


def turn_of(message: Json | None) -> Message | None:
    """As a dataset would hold it, without reasoning."""
    if not message:
        return None
    own = {"role": "assistant", "content": message.get("content") or ""}
    try:
        turns = messages_of(
            [own | {"tool_calls": message.get("tool_calls") or []}], Row(1, Notes(), Limits())
        )
    except (BadRow, RecursionError):
        return None
    return turn if turns and answer_text(turn := apart(turns[-1])[1]).strip() else None


def short_hash(value: object) -> str:
    return digest(value)[:16] if value else ""


def system_of(messages: list[Message]) -> str:
    return short_hash(messages[0]["content"] if messages[0]["role"] == "system" else "")


def schema_of(body: Json) -> str:
    shape = body.get("response_format")
    return short_hash(shape) if isinstance(shape, dict) and shape.get("type") != "text" else ""


def written(value: object, masks: bool) -> str:
    return json.dumps(masked(value) if masks else value, ensure_ascii=False) if value else ""


def row_of(served: Served, serving: Serving, scorer: str) -> KeptRequest | None:
    if not (question := served.question):
        return None
    shown: Any = masked(question) if serving.masks else question
    agrees, confidence = served.agrees(scorer), served.confidence
    row = KeptRequest(
        project_id=serving.project_id,
        uid=served.uid[:200].replace("\0", ""),
        asked=written(shown, masks=False),
        prompt=answer_text(shown["messages"][-1]).replace("\0", "\ufffd"),
        key=short_hash(question),
        system=system_of(question["messages"]),
        schema=schema_of(served.body),
        teacher_answer=written(turn_of(served.teacher_said), serving.masks),
        adapter_answer=written(turn_of(served.adapter_said), serving.masks),
        agrees=agrees,
        rank=UNRANKED if confidence is None else confidence - 2 * (agrees is False),
        **{
            name: getattr(served, name)
            for name in ("at", "token", "by_teacher", "teacher", "round", "confidence")
        },
    )
    texts = f"{row.asked} {row.prompt} {row.teacher_answer} {row.adapter_answer}"
    row.size, row.has_secret = len(texts.encode()) + ROW_BYTES, has_secret(texts)
    row.fresh = bool(row.teacher_answer)
    row.drawn = served.drawn and row.fresh
    return row if row.size <= MOST_BYTES else None


def keep(serving: Serving, scorer: str, every: Iterable[Served]) -> int:
    """One that is kept already gains the answer that came later. The caller holds the project's lock.
    Returns how many there was no room for."""
    room, new, grown, lacking = 0 if reserve.is_low() else quota.room(serving.project.owner), [], 0, 0
    for served in every:
        if not (row := row_of(served, serving, scorer)):
            continue
        if served.kept:
            own = KeptRequest.objects.filter(pk=served.kept)
            for size, fresh, flagged in own.values_list("size", "fresh", "has_secret"):
                more = {"fresh": fresh or row.fresh, "has_secret": flagged or row.has_secret}
                own.update(size=max(size, row.size), **more, **{name: getattr(row, name) for name in LATER})
                grown += max(row.size - size, 0)
        elif grown + row.size <= room:
            new.append((served, row))
            grown += row.size
        else:
            lacking += 1
    KeptRequest.objects.bulk_create(row for _, row in new)
    transaction.on_commit(partial(note_rows, new))
    grow(serving.project_id, grown)
    return lacking


def note_rows(stored: list[tuple[Served, KeptRequest]]) -> None:
    for served, row in stored:
        served.kept = row.pk


def grow(project_id: int, size: int) -> None:
    Serving.objects.filter(project=project_id).update(kept_bytes=F("kept_bytes") + size)


def delete(project: Project, chosen: QuerySet[KeptRequest]) -> tuple[int, list[Dataset]]:
    """Returns how many there were, and the datasets that still hold some. No later one will."""
    first, count = chosen.aggregate(first=Min("dataset"))["first"], 0
    while ids := list(chosen.order_by().values_list("pk", flat=True)[:SLICE]):
        with transaction.atomic():
            Project.objects.lock(project.pk)
            taken = KeptRequest.objects.filter(pk__in=ids).exclude(dataset=None).values_list("key", flat=True)
            newest = project.datasets.values_list("pk", flat=True).first() or 0
            Forgotten.objects.bulk_create(
                Forgotten(project=project, key=key, dataset=newest) for key in set(taken)
            )
            count += drop(project.pk, ids)
    return count, list(project.datasets.filter(pk__gte=first)) if first else []


def expire(serving: Serving, now: datetime) -> None:
    """Rows are in the order of their times, near enough, so only the oldest need be read."""
    oldest = KeptRequest.objects.filter(project=serving.project_id).order_by("pk").values_list("pk", "at")
    limit, count = now - timedelta(days=serving.keep_days), 1
    while ids := [pk for pk, at in oldest[:count] if at < limit]:
        with transaction.atomic():
            Project.objects.lock(serving.project_id)
            drop(serving.project_id, ids)
        count = SLICE


def drop(project_id: int, ids: list[int]) -> int:
    rows = KeptRequest.objects.filter(pk__in=ids)
    grow(project_id, -(rows.aggregate(size=Sum("size"))["size"] or 0))
    return rows.delete()[0]
