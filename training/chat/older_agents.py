"""Asks a chat job that began before the hub was upgraded. Its agent knows no questions over the socket, so
each is a stored input, and its answer is in the job's events."""

import asyncio
import re
from collections.abc import AsyncGenerator
from uuid import uuid4

from django.utils import timezone

from machines.files import store
from machines.jobs import transitions
from machines.models import Event, Job, JobFile
from nodeagent.protocol.calls import split
from nodeagent.protocol.chat import GONE, QUESTION, Question
from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.events import Piece
from training.chat.threads import in_thread

LOOK_SECONDS = 0.2
MAY_CALL = re.compile(r"[\n<\[{`]")


async def ask(job_id: int, question: Question) -> AsyncGenerator[Piece | None]:
    """As `machines.lines.ask` does."""
    key, answered, unread = uuid4().hex, False, ""
    try:
        seen = await in_thread(put, job_id, key, question)
        while not answered:
            await asyncio.sleep(LOOK_SECONDS)
            seen, pieces = await in_thread(pieces_after, job_id, key, seen)
            for piece in pieces:
                answered = bool(piece.finish)
                # An agent of format 1 leaves calls in the text, so what may be one waits for the end.
                if piece.calls is None and question.tools and (unread or MAY_CALL.search(piece.content)):
                    unread += piece.content
                    piece.content, piece.calls = split(unread) if answered else ("", [])
                yield piece
            if not pieces:
                yield None
    finally:
        await in_thread(close, job_id, key, answered)


def put(job_id: int, key: str, question: Question) -> int:
    """Returns the number of the job's last event before the question."""
    if question.shape or question.n > 1 or question.logprobs is not None:
        transitions.stop(job_id, "displaced", timezone.now())
        raise Refusal(
            "The machine must update its agent for this, and does so now. Try again in a minute.", 503
        )
    job = Job.objects.get(pk=job_id)
    file = store.save(job.owner_id, QUESTION + key, [question.model_dump_json().encode()])
    if not transitions.add_input(job_id, file.name, file):
        store.release([file])
    return job.events_count


def pieces_after(job_id: int, key: str, seen: int) -> tuple[int, list[Piece]]:
    events = Event.objects.filter(job=job_id, kind="piece", number__gt=seen).order_by("number")
    found = list(events.values_list("number", "data"))
    return found[-1][0] if found else seen, [Piece(**data) for _, data in found if data["question"] == key]


def close(job_id: int, key: str, answered: bool) -> None:
    """Forgets a question that has had its answer. Of any other, the machine is told that nobody waits."""
    asked = JobFile.objects.filter(job=job_id, name=QUESTION + key)
    if answered:
        transitions.drop_files(asked)
    elif job := Job.objects.filter(pk=job_id, files__in=asked).first():
        note = store.save(job.owner_id, GONE + key, [])
        if not transitions.add_input(job_id, note.name, note):
            store.release([note])
