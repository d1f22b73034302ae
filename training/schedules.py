"""Starts a round on a project's requests when it is time and enough is new, and sees to its promotion."""

from datetime import datetime

from cronsim import CronSim, CronSimError
from django.db import transaction
from django.db.models import Q, QuerySet
from django.http import Http404
from django.utils import timezone

from machines import wake
from machines.chores import chore, is_outage
from machines.models import Job
from nodeagent.protocol.errors import Refusal
from training import promotions
from training.exams import evidence, holdout, sittings
from training.models import Dataset, Project, Round, Schedule
from training.options import NewRound, NewSchedule, Options
from training.requests import datasets
from training.rounds import creating
from training.scoring import gate, splits
from training.scoring.confidence import ALPHA

FOR_THE_ROUND = {"student", "epochs", "max_steps", "lr", "max_cost", "hours", "launch"}
INHERITED = {"method", "rank", "precision", "thinking", "max_length"}  # from the live adapter's round
NAMED = {"@hourly": "0 * * * *", "@daily": "0 0 * * *", "@weekly": "0 0 * * 0", "@monthly": "0 0 1 * *"}


def next_time(cron: str, after: datetime) -> datetime:
    fields = NAMED.get(cron.lower(), cron)
    try:
        if len(fields.split()) == 5:
            return next(CronSim(fields, timezone.localtime(after)))
    except (CronSimError, StopIteration):
        pass
    raise Refusal(
        "Give a time in cron's five fields: minute, hour, day, month and weekday, as in 0 3 * * *.",
        field="cron",
    )


def change(project: Project, new: NewSchedule) -> Schedule:
    """With a time, it replaces the schedule. Without, it only turns that off, or runs it now."""
    now, found = timezone.now(), Schedule.objects.filter(project=project).first()
    if new.cron or not found:
        options = new.model_dump(include=FOR_THE_ROUND, exclude_defaults=True)
        fields = {"cron": new.cron.strip(), "min_rows": new.min_rows, "options": options}
        fields["next_at"] = next_time(new.cron.strip(), now)
        creating.check_machines(project.owner, Options(**options))
        found = Schedule.objects.update_or_create(project=project, defaults=fields)[0]
    elif not (new.off or new.now) or new.model_fields_set - {"cron", "off", "now"}:
        raise Refusal("Give the time too, since a schedule is replaced whole (--cron).", field="cron")
    elif new.now and not (new.off or found.next_at):
        raise Refusal("The schedule is off. Give its time (--cron).", 409, "cron")
    if new.off or new.now:
        Schedule.objects.filter(pk=found.pk).update(next_at=None if new.off else now)
        advance.soon(found)
    wake.owner(project.owner_id)
    return Schedule.objects.get(pk=found.pk)


def waiting() -> QuerySet[Schedule]:
    going = Round.objects.unfinished().values("pk")
    made = Q(dataset__state__in=[Dataset.State.READY, Dataset.State.FAILED])
    ended = Q(round__isnull=False) & ~Q(round__in=going)
    return Schedule.objects.filter(
        Q(next_at__lte=timezone.now()) | made | ended, project__owner__is_active=True
    )


def give_up(schedule: Schedule, reason: str) -> None:
    note(schedule, f"It could not go on. {reason}", dataset=None, round=None)
    move_on(schedule)


@chore(waiting, owner="project__owner", give_up=give_up)
def advance(schedule: Schedule) -> None:
    """One step of a run: its dataset, its round, or that round's promotion."""
    try:
        if schedule.round and not schedule.round.status.unfinished:
            conclude(schedule, schedule.round)
        elif schedule.dataset and schedule.dataset.state != Dataset.State.IMPORTING:
            start_round(schedule, schedule.dataset)
        elif schedule.next_at and schedule.next_at <= timezone.now():
            begin(schedule)
    except (Refusal, Http404) as refusal:
        if is_outage(refusal):
            raise
        what = f"Round {schedule.round_id} is not promoted" if schedule.round_id else "It did not run"
        note(schedule, f"{what}. {refusal}", dataset=None, round=None)


def note(schedule: Schedule, outcome: str, **fields: object) -> None:
    Schedule.objects.filter(pk=schedule.pk).update(outcome=outcome, outcome_at=timezone.now(), **fields)
    wake.owner(schedule.project.owner_id)


def move_on(schedule: Schedule) -> None:
    """From now, so that however many times were missed, it runs once."""
    due = Schedule.objects.filter(pk=schedule.pk, next_at__lte=timezone.now())
    due.update(next_at=next_time(schedule.cron, timezone.now()))


def begin(schedule: Schedule) -> None:
    project = schedule.project
    move_on(schedule)
    if going := schedule.dataset or project.rounds.unfinished().first():
        note(schedule, f"It did not run, because {going} has not ended.")
        return
    # Those that a dataset has taken are still new until a round has trained on that.
    last = project.datasets.filter(rounds__adapter__isnull=False, rounds__partial=False).first()
    untrained = Q(fresh=True) | Q(dataset__gt=last.pk if last else 0)
    if (count := project.requests.filter(untrained)[: schedule.min_rows].count()) < schedule.min_rows:
        raise Refusal(f"It needs {schedule.min_rows:,} requests with new labels, and has {count:,}.")
    with transaction.atomic():
        note(schedule, "It is making a dataset of the requests.", dataset=datasets.begin(project))


def start_round(schedule: Schedule, dataset: Dataset) -> None:
    project = schedule.project
    if (exam := project.exam) and project.waiting_groups >= (
        1 if exam.group_count < splits.MOST_GROUPS else 100
    ):
        holdout.refresh(project)
    live = sittings.live_round(project)
    same_student = live and schedule.options.get("student", project.student) == live.student
    inherited = live.options.model_dump(include=INHERITED) if live and same_student else {}
    given = inherited | schedule.options | {"project": str(project), "datasets": [dataset.pk]}
    # So that a hub which dies here starts no second.
    key = f"scheduled {schedule.outcome_at:%Y-%m-%d %H:%M:%S.%f}"
    round = creating.create(project.owner, NewRound(**given, key=key))
    note(schedule, f"It has started {round}.", dataset=None, round=round)


def conclude(schedule: Schedule, round: Round) -> None:
    if round.status.state != Job.State.DONE:
        raise Refusal(f"It is {round.status.state}. {round.status.reason}".strip())
    if promotions.live_id(project := round.project) == round.pk:
        note(schedule, f"Round {round.pk} is live.", round=None)
        return
    if (verdict := evidence.verdict_now(round, queue=True)).pending:
        return
    if not verdict.passed:
        count_try(project)
        raise Refusal(f"The gate says “{verdict.verdict}”. {verdict.objections}")
    why = "A scheduled round that has passed the gate."
    if (promoter := project.promoter) and promoter.is_staff and promoter.is_active:
        number = count_try(project)
        level = gate.level_of_try(number, min(project.alpha, ALPHA))
        why = f"Try {number} against {verdict.rival} needs p ≤ {level:.2g}, and has p = {verdict.p:.2g}."
        if verdict.p is not None and verdict.p <= level:
            promotions.promote(promoter, round, f"Automatic. {why}", fingerprint=verdict.fingerprint)
            note(schedule, f"Round {round.pk} has promoted itself. {why}", round=None)
            return
    promotions.request(round, why)
    note(schedule, f"It has asked staff to promote {round}. {why}", round=None)


@transaction.atomic
def count_try(project: Project) -> int:
    """A try that fails counts too, or the lucky one would always be the first."""
    locked = Project.objects.select_for_update(no_key=True).get(pk=project.pk)
    number = locked.tries.get(rival := str(promotions.live_id(locked)), 0) + 1
    Project.objects.filter(pk=project.pk).update(tries=locked.tries | {rival: number})
    return number
