"""Hands each job that has ended to the handler of its kind. A handler may be called more than once."""

from collections.abc import Callable

from machines import wake
from machines.chores import chore
from machines.models import Job

HANDLERS: dict[str, Callable[[Job], None]] = {}


def handles(kind: str) -> Callable[[Callable[[Job], None]], Callable[[Job], None]]:
    return lambda handler: HANDLERS.setdefault(kind, handler)


@chore(lambda: Job.objects.filter(handled=False))
def handle(job: Job) -> None:
    if handler := HANDLERS.get(job.kind):
        handler(job)
    # If it was resumed and has ended again meanwhile, that ending is still to be handled.
    Job.objects.filter(pk=job.pk, ended_at=job.ended_at).update(handled=True)
    wake.job(job.pk)
    wake.owner(job.owner_id)
