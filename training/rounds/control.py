"""Stop, Resume, Cancel and the rest. Each locks the round and reads it afresh, so two at once take turns."""

from django.db import transaction
from django.db.models import F

from machines.files import store
from machines.jobs import transitions
from machines.models import Job
from nodeagent.protocol import units
from nodeagent.protocol.errors import Refusal
from training import students
from training.exams import sharing, sittings
from training.exports import removal
from training.models import Entry, Exam, Round, RoundJob, Sitting
from training.options import Naming
from training.rounds import creating, endings, links, searching
from training.rounds.preparing import prepare
from training.scoring.margin import Standing

State = Job.State


def stop(round: Round) -> None:
    end(round, State.STOPPED, "stop")


def cancel(round: Round) -> None:
    end(round, State.CANCELLED, "cancel")


@transaction.atomic
def end(round: Round, state: str, verb: str) -> None:
    round = Round.objects.locked(round)
    if not links.leave(round, state):
        raise Refusal(
            f"Round {round.pk} has ended ({round.status.state}), so there is nothing to {verb}.", 409
        )


def resume(
    round: Round,
    hours: float | None = None,
    allow_cpu: bool = False,
    anywhere: bool = False,
    max_cost: float | None = None,
    launch: str = "",
) -> None:
    if launches := launch or (not anywhere and round.options.launch):  # it must get the student
        options = round.options.model_copy(update={"launch": launches})
        students.pin_for(round.project.owner_id, round.student, round.revision, options, needs_weights=False)
    requeue(round, hours, allow_cpu, anywhere, max_cost, launch)


@transaction.atomic
def requeue(
    round: Round, hours: float | None, allow_cpu: bool, anywhere: bool, max_cost: float | None, launch: str
) -> None:
    round = Round.objects.locked(round)
    if round.status.state not in Job.RESUMABLE:
        raise Refusal(
            f"Round {round.pk} is {round.status.state}. Only a stopped or failed round resumes.", 409
        )
    if not round.resumes_on_the_hub:
        raise Refusal(f"Round {round.pk} is trained outside. Run its script again, from its checkpoint.", 409)
    loosen(round, allow_cpu, anywhere)
    if max_cost or round.options.max_cost:
        move_cap(round, max_cost or round.options.max_cost or 0)
    if launch:  # from now on, such as a machine with a larger card
        round.options.launch, round.options.machine = launch, ""
        round.options.hours = hours or round.options.hours
        creating.check_machines(round.project.owner, round.options, *round.asked)
    if round.search.rates:  # its jobs have each had only a part of its time
        hours = round.options.hours = hours or round.options.hours
    round.links.rejoin()
    if transitions.resume(round.job_id, hours and hours * 3600):
        round.sitting, round.baseline, round.teacher_sitting, round.verdict = None, None, None, ""
        round.standing = Standing(margin=round.standing.margin)
        round.guardings.all().delete()
        links.replace_sittings(round, {})
        prepare.soon(round)
    if round.searching:
        searching.resume(round)
    for link in round.links.current().exclude(role__in=RoundJob.TRAINS):
        transitions.resume(link.job_id)
    round.save(update_fields=["options", "sitting", "baseline", "verdict", "teacher_sitting", "standing"])
    links.changed(round)


def move_cap(round: Round, cap: float) -> None:
    spent = round.cost or 0
    if cap <= spent or (round.status.cause == "cost" and cap <= (round.options.max_cost or 0)):
        raise Refusal(
            f"Round {round.pk} has cost {units.money(spent)}. Resume it with a higher cap.", 409, "max_cost"
        )
    round.options.max_cost = cap


@transaction.atomic
def widen(round: Round, allow_cpu: bool, anywhere: bool) -> None:
    """Lets a round go to a CPU, or to another machine than the one that it named or would launch."""
    loosen(round := Round.objects.locked(round), allow_cpu, anywhere)
    round.save(update_fields=["options"])
    links.changed(round)


def loosen(round: Round, allow_cpu: bool, anywhere: bool) -> None:
    round.options.allow_cpu |= allow_cpu
    if anywhere:
        round.options.machine = round.options.launch = ""


def describe(round: Round, naming: Naming) -> None:
    given = {
        name: value.replace("\r\n", "\n").strip()
        for name, value in naming.model_dump(exclude_unset=True).items()
    }
    Round.objects.filter(pk=round.pk).update(**given)
    links.changed(round)


def examine(round: Round) -> None:
    """For the partial adapter of a round that stopped."""
    with transaction.atomic():
        round = Round.objects.locked(round)
        if not round.can_examine_partial:
            raise Refusal("Only a stopped or failed round that has a checkpoint is examined this way.", 409)
        if not round.exam:
            raise Refusal(f"Round {round.pk} has no exam.", 409)
        endings.examine(round)
    endings.note_verdict(round)


@transaction.atomic
def remove(round: Round) -> None:
    round = Round.objects.locked(round)
    if round.status.unfinished:
        raise Refusal(f"Round {round.pk} is {round.status.state}. Stop or cancel it first.", 409)
    if round.promotions.exists():
        raise Refusal(f"Round {round.pk} is or was live, so it cannot be removed.", 409)
    if Round.objects.unprepared().filter(parent=round).exclude(job__state=State.CANCELLED).exists():
        raise Refusal(f"A round that continues {round} has yet to take its adapter.", 409)
    if round.entries_of_adapter.filter(trial__prepared=False).exists():
        raise Refusal(f"A trial has yet to take the adapter of {round}.", 409)
    files, own = [round.adapter, round.trained], [round.job, *(run.job for run in round.runs)]
    shared = [link for link in round.parts if link.role not in RoundJob.TRAINS]
    for export in round.exports.all():
        removal.remove(export)
    its_sittings = set(Sitting.objects.filter(adapter=round.adapter) if round.adapter else [])
    earlier = (Sitting.of(link.job) for link in shared if link.role == RoundJob.Role.EARLIER)
    its_sittings |= {
        each for each in earlier if each.adapter and not Round.objects.filter(adapter=each.adapter).exists()
    }
    Entry.objects.filter(round=round, round__sitting__figures__isnull=False).update(
        kept_sitting=round.sitting
    )
    with transitions.locked(round.job_id):  # locks go from job to round
        round.delete()
    for link in shared:
        sharing.let_go(link.job, round.job_id)
    for sitting in its_sittings:
        if sittings.discard(sitting) and sitting.figures and sitting.pk == round.sitting_id:
            Exam.objects.filter(pk=sitting.exam_id).update(removed_tries=F("removed_tries") + 1)
    for job in own:
        transitions.remove(job)
    store.release(files)
