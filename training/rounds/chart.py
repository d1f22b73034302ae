"""The points of a round's loss chart."""

from collections import defaultdict
from itertools import pairwise

import numpy as np
from django.db.models import Q
from pydantic import BaseModel

from machines.models import Event
from training.models import Round

BUCKETS, CURVE_BUCKETS = 600, 100
MEASURES = ("margin", "reward", "distance")
Point = tuple[int, float]


class Change(BaseModel):
    step: int
    machine: str


class Curve(BaseModel):
    lr: float
    loss: list[Point]
    validation: list[Point]


class Chart(BaseModel):
    steps: int | None
    loss: list[Point]
    validation: list[Point]
    checkpoints: list[int]
    changes: list[Change]  # where another attempt took over
    measures: dict[str, list[Point]]  # `margin`, `reward` and `distance`, where its objective has them
    search: list[Curve]  # one for each rate, from the lowest up


def of(round: Round) -> Chart:
    attempts = [attempt for job in round.lineage for attempt in job.attempts.all() if attempt.first_step]
    # Steps that a later attempt did again are drawn once, as it did them.
    standing, redone_from = Q(pk=None), 2**31
    for attempt in reversed(attempts):
        standing |= Q(job=attempt.job_id, attempt_number=attempt.number, step__lt=redone_from)
        redone_from = min(redone_from, attempt.first_step or redone_from)

    def points(kind: str) -> list[Point]:
        found = Event.objects.filter(standing, kind=kind).values_list("step", "value")
        return sorted((step, value) for step, value in found if step is not None and value is not None)

    steps = Event.objects.filter(standing, kind="step").order_by("step")
    names = () if round.options.objective == "sft" else MEASURES
    rows = list(steps.values_list("step", *(f"data__{name}" for name in names))) if names else []
    measures = {
        name: [(row[0], row[n]) for row in rows if row[n] is not None] for n, name in enumerate(names, 1)
    }
    stored = Event.objects.filter(standing, kind="checkpoint").values_list("step", flat=True)
    checkpoints = sorted(set(filter(None, stored)))
    return Chart(
        steps=round.job.latest.step.steps if round.job.latest.step else None,
        loss=thin(points("step")),
        validation=thin(points("validation")),
        checkpoints=checkpoints[:: len(checkpoints) // 100 + 1],
        changes=[
            Change(step=(each.first_step or 1) - 1, machine=each.machine.name)
            for before, each in pairwise(attempts)
            if before.job_id == each.job_id or before.machine_id != each.machine_id
        ],
        measures={name: thin(own) for name, own in measures.items() if own},
        search=curves(round),
    )


def curves(round: Round) -> list[Curve]:
    rates = {run.job.pk: run.lr for run in round.runs}
    found: dict[tuple[float, str], dict[int, float]] = defaultdict(dict)
    events = Event.objects.filter(job__in=rates, kind__in=["step", "validation"]).order_by("attempt_number")
    for job, kind, step, value in events.values_list("job", "kind", "step", "value"):
        if step is not None and value is not None:
            found[rates[job], kind][step] = value

    def points(lr: float, kind: str) -> list[Point]:
        return thin(sorted(found[lr, kind].items()), CURVE_BUCKETS)

    return [
        Curve(lr=lr, loss=points(lr, "step"), validation=points(lr, "validation"))
        for lr in sorted(set(rates.values()))
    ]


def thin(points: list[Point], buckets: int = BUCKETS) -> list[Point]:
    """Keeps the lowest and the highest of each stretch, so that a spike survives."""
    if len(points) <= 2 * buckets:
        return points
    values, kept = np.array([value for _, value in points]), {0, len(points) - 1}
    for stretch in np.array_split(np.arange(len(points)), buckets):
        kept |= {stretch[values[stretch].argmin()], stretch[values[stretch].argmax()]}
    return [points[index] for index in sorted(kept)]
