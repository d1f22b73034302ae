"""Writes what /v1/ has served, once a second and on a thread of its own, so that no answer waits for it."""

import logging
import threading
import time
from collections import defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

from django.conf import settings
from django.db import connection, transaction

from machines.outages import OUTAGES
from training.chat import traffic
from training.chat.threads import in_thread
from training.models import Project

logger = logging.getLogger(__name__)
MOST_WAITING = 20_000  # while the database is away; beyond that the oldest are lost


@dataclass
class Record:
    project: int
    at: datetime
    counts: traffic.Counts


class Recorder:
    def __init__(self) -> None:
        self.waiting: deque[Record] = deque(maxlen=MOST_WAITING)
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
    traffic.add(project_id, ((each.at, each.counts) for each in records))


recorder = Recorder()
