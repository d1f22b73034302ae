"""Gives a script its round and attempt, and takes its events."""

from contextlib import suppress
from dataclasses import replace
from datetime import datetime

from django.db import transaction
from pydantic import ValidationError

from machines.files import reserve, store
from machines.fleet.joining import NAME
from machines.jobs import attempts, events
from machines.models import Attempt, Job, Machine
from machines.models.fleet import Kind
from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.messages import ATTEMPT_OVER
from nodeagent.protocol.outside import Progress, Receipt, Script, Welcome
from nodeagent.protocol.specs import Recipe, Student
from training import projects, students
from training.models import Project, Round
from training.options import Options
from training.rounds import creating
from training.students import Pinned
from webapp.accounts import secrets
from webapp.accounts.models import User

State = Job.State


def begin(user: User, script: Script, now: datetime) -> Welcome:
    """The script gets a machine's token, so that it uses the routes that every attempt has."""
    project, student, token = projects.find_or_new(user, script.project), pinned(script), secrets.make("rhm")
    project.access(user).require(manages=True)  # its token would outlast a membership
    with transaction.atomic():
        project = Project.objects.select_for_update(no_key=True).get(pk=projects.saved(project).pk)
        round = project.rounds.filter(key=key_of(script), job__kind=Job.OUTSIDE).first()
        attempt = same_attempt(round, script) if round else None
        if not round or round.job.state in (State.DONE, State.CANCELLED):
            round = record(user, project, script, student, parent=round)
        if attempt:
            Machine.objects.filter(pk=attempt.machine_id).update(digest=secrets.digest(token))
        else:
            round.links.rejoin()
            attempt = attempts.start_outside(round.job_id, new_machine(round, script, token, now), now)
    return Welcome(round=round.pk, path=round.get_absolute_url(), attempt=attempt.pk, token=token)


def key_of(script: Script) -> str:
    return f"script:{script.key}"


def pinned(script: Script) -> Pinned:
    name, revision = script.student.id, script.student.revision
    if not name:
        raise Refusal("The model does not say which student it was loaded from. Name it with student=.")
    named = Student(id=name).is_folder or students.MODEL_ID.fullmatch(name)
    if not (named and (name + revision).isprintable() and len(name) <= 300 and len(revision) <= 64):
        raise Refusal("A student is a Hugging Face id or a folder, and its revision a commit or a branch.")
    if not students.is_pinned(revision):
        with suppress(Refusal):  # the script may have a private model, which the hub cannot see
            return students.pin(name, revision)
    return Pinned(name, revision, script.parameters)


def same_attempt(round: Round, script: Script) -> Attempt | None:
    """Nothing, if this run of the script is to have a new one."""
    newest = round.job.attempts.select_related("machine").last()
    if not newest or script.run > newest.machine.instance:
        return None
    if script.run < newest.machine.instance:
        raise Refusal(f"A later run of this script has carried on with {round}.", ATTEMPT_OVER)
    if newest.state != Attempt.State.ENDED:
        return newest
    if script.finished and round.job.state == State.STOPPED:  # it never heard the Stop, and finished first
        return None
    raise Refusal(f"Round {round.pk} is {round.job.state}.", ATTEMPT_OVER)


def record(user: User, project: Project, script: Script, student: Pinned, parent: Round | None) -> Round:
    """`parent` has ended for good, and the script goes on from one of its checkpoints."""
    if parent:
        Round.objects.filter(pk=parent.pk).update(key="")
    Project.objects.filter(pk=project.pk, student="").update(student=student.id)
    student = replace(student, parameters=student.parameters or script.parameters)
    options = Options(**{name: value for name, value in script.recipe.items() if fits(name, value)})
    fields = {"key": key_of(script), "system": script.system, "exam": project.exam, "started_by": user}
    return creating.record(project, student, [], options, Job.OUTSIDE, parent, **fields)


def fits(name: str, value: object) -> bool:
    """A script may train in ways that the hub would not, and that must not cost it its round."""
    try:
        return name in Recipe.model_validate({name: value}).model_fields_set
    except ValidationError:
        return False


def new_machine(round: Round, script: Script, token: str, now: datetime) -> Machine:
    """An earlier run that is still going is no longer heard, and is not told to stop."""
    Machine.objects.filter(attempts__job=round.job_id, revoked_at=None).update(revoked_at=now)
    own = Machine.objects.filter(owner=round.project.owner_id, kind=Kind.OUTSIDE)
    own.filter(attempts=None).delete()  # of rounds that were removed
    host = NAME.match(script.hostname.partition(".")[0][:32])
    return own.create(
        owner_id=round.project.owner_id,
        kind=Kind.OUTSIDE,
        name=f"{host[0] if host else 'script'} ({round})",  # no machine that joins can have this name
        instance=script.run,
        digest=secrets.digest(token),
    )


def hear(attempt: Attempt, progress: Progress, now: datetime) -> Receipt:
    with attempts.holding(attempt, now) as attempt:
        events.add(attempt, progress.first, progress.events)
    if progress.events and reserve.is_low():  # they were not taken
        raise store.DiskFull
    return Receipt.model_validate({"stored": attempt.events_count, "stop": attempt.job.stop_cause or None})
