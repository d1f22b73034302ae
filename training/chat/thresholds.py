"""Works out from its exam when the live adapter may answer under the route `sure`, and watches over that."""

from datetime import datetime
from typing import Any

import numpy as np

from machines import wake
from nodeagent.protocol import units
from nodeagent.protocol.rows import Message, with_system
from nodeagent.protocol.scorers import RIGHT_OR_WRONG
from training.exams import evidence, leaks, marks, sittings
from training.models import Serving, Sitting
from training.models.serving import Threshold
from training.requests.keeping import short_hash, system_of
from training.scoring import confidence

NOT_RIGHT_OR_WRONG = "`sure` is for answers that are right or wrong, and this exam is scored by {}."


def parts_of(messages: list[Message], tools: Any) -> dict[str, str]:
    """In which a request may differ from everything that the adapter was examined on."""
    is_later = any(turn["role"] == "assistant" for turn in messages)
    return {"system": system_of(messages), "tools": short_hash(tools), "turns": "several" * is_later}


def refresh(serving: Serving) -> None:
    """Only what is final has a basis, so the rest is worked out again the next time."""
    if serving.route == Serving.Route.SURE and serving.threshold.basis != serving.basis:
        basis, found = serving.basis, work_out(serving)
        found.basis = basis if found.rows else ""
        if found != serving.threshold:
            Serving.objects.filter(pk=serving.pk).update(threshold=found, watch=confidence.Watch())
            wake.owner(serving.project.owner_id)


def work_out(serving: Serving) -> Threshold:
    project, bound = serving.project, serving.max_error
    if not (live := sittings.live_round(project)):
        return Threshold(problem="Nothing is live yet.")
    if not (exam := project.exam):
        return Threshold(problem="The project has no exam.")
    if exam.scorer not in RIGHT_OR_WRONG:
        return Threshold(problem=NOT_RIGHT_OR_WRONG.format(exam.scorer))
    sitting = sittings.of_live(project)
    if sitting and sitting.figures and "shape" not in sitting.job.spec:  # it is from before confidences
        Sitting.objects.filter(pk=sitting.pk).update(key=None)
        sitting = None
    if not (sitting := sitting or sittings.request(exam, sittings.of_round(live))).figures:
        return Threshold(problem=f"The live adapter {evidence.progress_of(sitting)} {exam}.")
    # One row of each group, since the bound takes them to be independent.
    rows = np.unique([row["group"] for row in exam.rows], return_index=True)[1]
    rows = rows[~leaks.trained_on(sitting)[rows]]
    sure = np.array([answer.confidence or 0 for answer in sitting.answers])[rows]
    wrong = ~(marks.of(sitting)[rows] >= 1)
    found = Threshold(value=confidence.threshold(sure, wrong, bound), rows=len(rows))
    if found.value is None:
        found.problem = why_not(len(rows), confidence.rows_needed(sure, wrong, bound), bound)
        return found
    found.answered, found.wrong = (sure >= found.value).mean(), (wrong & (sure >= found.value)).mean()
    seen = [parts_of(with_system(row["messages"], live.system), row.get("tools")) for row in exam.rows]
    found.constant = {name: own for name, own in seen[0].items() if all(each[name] == own for each in seen)}
    return found


def why_not(rows: int, needed: int | None, bound: float) -> str:
    if needed is None:
        return f"Even its surest answers are wrong on more than {units.percent(bound)} of the exam."
    return (
        f"The exam has {rows:,} rows that can be used, and an error of {units.percent(bound)} needs at least "
        f"{needed - rows:,} more."
    )


def note_checks(serving: Serving, wrong: list[bool], now: datetime) -> None:
    """The caller holds the project's lock."""
    watch = serving.watch
    for each in wrong:
        watch.note(each, serving.max_error)
        if watch.is_broken and serving.route == Serving.Route.SURE:
            serving.route, serving.drifted_at = Serving.Route.SHADOW, now
            serving.drift = (
                f"Random checks find the adapter wrong on over {units.percent(serving.max_error)} "
                "of requests, so the teacher answers again. A round on newer requests may mend that."
            )
            serving.save(update_fields=["route", "drifted_at", "drift"])
            wake.owner(serving.project.owner_id)
    serving.save(update_fields=["watch"])


def standing(serving: Serving) -> str:
    """How requests are answered now, for people."""
    found, watch = serving.threshold, serving.watch
    if not serving.teacher_id and serving.route != Serving.Route.STUDENT:
        return "Its teacher has been removed, so it has no route. Choose another."
    if serving.route != Serving.Route.SURE:
        return serving.drift or f"{serving.get_route_display()}."
    if serving.usable_threshold is None:
        return f"The teacher answers for now. {found.problem or 'The threshold is being worked out.'}"
    return (
        f"The adapter answers when its confidence is {found.value:g} or more. Of {found.rows:,} exam rows, "
        f"it would answer {units.percent(found.answered)}, and be wrong on {units.percent(found.wrong)} of "
        f"all. It was wrong in {watch.wrong:,} of {watch.checks:,} random checks since."
    )
