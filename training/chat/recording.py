"""Writes what /v1/ has served, once a second and on a thread of its own, so that no answer waits for it."""

import logging
import threading
import time
from collections import Counter, defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

from django.conf import settings
from django.db import connection, transaction
from django.utils import timezone

from machines.outages import OUTAGES
from training.chat import thresholds, traffic
from training.chat.threads import in_thread
from training.models import Project, Serving
from training.requests import keeping
from training.requests.keeping import Served

logger = logging.getLogger(__name__)
MOST_WAITING = 20_000  # while the database is away; beyond that the oldest are lost


@dataclass
class Record:
    project: int
    at: datetime
    counts: traffic.Counts
    served: Served | None = None
    may_keep: bool = False
    final: bool = False  # no further answer to it is coming


class Recorder:
    def __init__(self) -> None:
        self.waiting: deque[Record] = deque(maxlen=MOST_WAITING)
        self.writing = threading.Lock()
        self.thread = threading.Thread(target=self._keep_writing, name="recorder", daemon=True)

    async def add(self, record: Record) -> None:
        self.waiting.append(record)
        if not settings.RECORD_SECONDS:
            await in_thread(self.write)
        elif not self.thread.ident:
            self.thread.start()

    def _keep_writing(self) -> None:
        while True:
            time.sleep(settings.RECORD_SECONDS)
            if self.waiting:
                self.write()
                connection.close()

    def write(self) -> None:
        with self.writing:
            self._write()

    def _write(self) -> None:
        by_project = defaultdict(list)
        with suppress(IndexError):
            for _ in range(len(self.waiting)):
                record = self.waiting.popleft()
                by_project[record.project].append(record)
        for pk, records in by_project.items():
            try:
                store(pk, records)
            except OUTAGES as error:
                logger.warning("What has been served waits for the database: %s", error)
                self.waiting.extend(records)
            except Exception:
                logger.exception("What has been served could not be recorded.")


@transaction.atomic
def store(project_id: int, records: list[Record]) -> None:
    Project.objects.lock(project_id)
    serving = (
        Serving.objects.select_related("project__exam", "project__owner").filter(project=project_id).first()
    )
    counted = [(each.at, each.counts) for each in records]
    if serving:
        counted.append((timezone.now(), store_routed(serving, records)))
    traffic.add(project_id, counted)


def store_routed(serving: Serving, records: list[Record]) -> traffic.Counts:
    exam, counts, checks = serving.project.exam, Counter[str](), []
    scorer = exam.scorer if exam else ""
    if spent := sum(each.counts["spent"] for each in records):
        serving.spent, serving.spent_on = serving.spent_today + spent / traffic.MONEY, timezone.localdate()
        serving.save(update_fields=["spent", "spent_on"])
    for served in (each.served for each in records if each.served and each.final):
        if (agrees := served.agrees(scorer)) is not None and served.drawn:
            counts.update(compared=1, agreed=agrees)
        if served.check and served.check == serving.threshold.basis and keeping.turn_of(served.teacher_said):
            checks.append(not (served.by_teacher or agrees))
    if checks:
        counts.update(checked=len(checks), wrong=sum(checks))
        thresholds.note_checks(serving, checks, timezone.now())
    if serving.keep_days and (kept := {id(r.served): r.served for r in records if r.served and r.may_keep}):
        counts["unkept"] = keeping.keep(serving, scorer, kept.values())
    return +counts


recorder = Recorder()
