"""Runs Celery's worker and beat as threads beside Daphne."""

import threading

from celery.beat import EmbeddedService, Scheduler

from machines import chores
from machines.fleet import presence
from webapp.celery import app
from webapp.server.daphne import BoundedServer

WORKER_THREADS = 8


class EmbeddedServer(BoundedServer):
    def run(self) -> None:
        # This is the only process, so whatever the last one held is held no longer.
        chores.forget_claims()
        presence.forget_connections()
        worker = app.WorkController(
            pool="threads",
            concurrency=WORKER_THREADS,
            without_heartbeat=True,
            without_mingle=True,
            without_gossip=True,
        )
        threading.Thread(target=worker.start, name="celery", daemon=True).start()
        EmbeddedService(app, max_interval=1, thread=True, scheduler_cls=Scheduler).start()
        super().run()
