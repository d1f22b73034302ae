"""Several rounds side by side: the settings that differ, and what came of each."""

from typing import Any

from pydantic import BaseModel

from nodeagent.protocol.errors import Refusal
from training.models import Round, Sitting
from webapp.accounts.models import User

MOST = 8


class Column(BaseModel):
    id: int
    name: str
    notes: str
    state: str
    settings: dict[str, Any]  # only those in which the rounds differ
    score: float | None
    low: float | None
    high: float | None
    unit: str
    exam: str  # scores on different exams say nothing of each other
    verdict: str
    guards: dict[str, float | None]
    steps: int | None
    validation_loss: float | None
    seconds: float
    cost: float | None


class Comparison(BaseModel):
    differing: list[str]
    same_exam: bool
    rounds: list[Column]


def find(user: User, ids: list[int]) -> list[Round]:
    if not 2 <= len(ids := list(dict.fromkeys(ids))) <= MOST:
        raise Refusal(f"Choose from 2 to {MOST} rounds to compare.")
    return [Round.objects.with_status().find(user, pk) for pk in ids]


def settings_of(round: Round) -> dict[str, Any]:
    data = ", ".join(f"{each} (dataset {each.pk})" for each in round.datasets.order_by("pk"))
    own = {
        "project": str(round.project),
        "student": round.student,
        "revision": round.revision[:12],
        "data": data,
    }
    own |= {"from": round.origin, "system": round.system, "teacher": str(round.teacher)}
    return own | round.options.model_dump()


def sittings_of(rounds: list[Round]) -> list[Sitting]:
    """Those of the exam that most have sat."""
    sat = [each.sitting for each in rounds if each.sitting and each.sitting.figures]
    return max(
        ([other for other in sat if other.exam_id == each.exam_id] for each in sat), key=len, default=[]
    )


def of(rounds: list[Round]) -> Comparison:
    settings = list(map(settings_of, rounds))
    differing = [name for name, value in settings[0].items() if any(each[name] != value for each in settings)]
    columns = [
        column(round, {name: own[name] for name in differing})
        for round, own in zip(rounds, settings, strict=True)
    ]
    same_exam = len({each.exam_id for each in rounds if each.sitting}) <= 1
    return Comparison(differing=differing, same_exam=same_exam, rounds=columns)


def column(round: Round, settings: dict[str, Any]) -> Column:
    figures, latest = (round.sitting and round.sitting.figures) or {}, round.job.latest
    return Column(
        id=round.pk,
        name=round.name,
        notes=round.notes,
        state=round.status.state,
        settings=settings,
        **{name: figures.get(name) for name in ("score", "low", "high")},
        unit=round.exam.scoring.unit if round.exam else "",
        exam=str(round.exam or ""),
        verdict=round.verdict_text,
        guards={str(each.sitting.exam): each.sitting.score for each in round.guardings.all()},
        steps=latest.step and latest.step.step,
        validation_loss=latest.validation and latest.validation.best_loss,
        seconds=round.seconds,
        cost=round.cost,
    )
