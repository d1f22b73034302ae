"""A teacher answers a dataset's prompts, and that makes a new dataset."""

from collections.abc import Iterator
from dataclasses import dataclass

from django.db import transaction
from django.db.models import Avg, Count, Q
from django.utils import timezone

from machines import wake
from machines.files import quota, store
from machines.jobs import transitions
from machines.models import Job
from nodeagent.protocol import units
from nodeagent.protocol.errors import Refusal, at_field
from nodeagent.protocol.rows import Example, dump_line, waits
from training.asking import briefs, jobs, naming, on_machine, questions
from training.models import Asking, Dataset, Project, Reply, RoundJob
from training.models.askings import MOST_TRIES, Brief, digest
from training.options import NewLabelling
from training.readers import Report
from training.readers.tally import Tally
from webapp.accounts.models import User

State = Dataset.State


def request(user: User, prompts: Dataset, new: NewLabelling) -> Dataset:
    """The same request again gives the same dataset, and resumes its labelling if that has stopped."""
    with at_field("teacher"):
        if not new.teacher:
            raise Refusal("Name the teacher, such as endpoint:NAME.")
        model = naming.model_named(user, prompts.owner, new.teacher)
    brief = briefs.of_teacher(model, new)
    if new.max_cost:
        naming.require_price(prompts.owner, model)
    with transaction.atomic():
        dataset = ensure(prompts, brief, prompts.owner_id, only_sample=new.preview)
        assert dataset.job
        if not new.preview or dataset.job.asking.only_sample:
            Asking.objects.filter(job=dataset.job).update(requested=True, max_cost=new.max_cost)
    return Dataset.objects.get(pk=dataset.pk)


def ensure(given: Dataset, brief: Brief, owner_id: int, only_sample: bool = False) -> Dataset:
    """At that owner's cost. The caller makes something await it, in the same transaction."""
    prompts = Dataset.objects.select_for_update(no_key=True).get(pk=given.pk)
    if not (prompts.can_be_labelled and prompts.file):
        has_all = prompts.state == State.READY and prompts.findings.kind == "chat"
        why = "Every row has an answer already." if has_all else prompts.reason
        raise Refusal(f"{prompts} has no prompts that wait for answers. {why}".strip(), 409)
    key = digest(
        prompts.pk, prompts.file.sha256, brief.identity, *[owner_id] * (owner_id != prompts.owner_id)
    )
    if same := Dataset.objects.filter(key=key).first():
        with transitions.locked(same.job_id or 0) as job:
            if not only_sample:  # the request for a sample is no leave to label all without a cap
                Asking.objects.filter(job=job, only_sample=True).update(only_sample=False, requested=False)
            if not only_sample or (job.asking.only_sample and job.cause != Asking.PREVIEW):
                transitions.resume(job.pk)
        return same
    quota.require(owner_id, prompts.file.size)
    name, size = f"{prompts.name[:150]}, labelled by {str(brief)[-80:]}", prompts.findings.waiting
    purpose, title = Asking.Purpose.LABELLING, f"labels for {prompts}"
    asking = jobs.ask(owner_id, purpose, brief, prompts.file, size or prompts.findings.kept, title)
    Asking.objects.filter(pk=asking.pk).update(only_sample=only_sample)
    made = {"name": name, "state": State.LABELLING, "origin": prompts, "key": key, "job_id": asking.job_id}
    dataset = Dataset.objects.create(owner_id=owner_id, **made)
    Job.objects.filter(pk=asking.job_id).update(url=dataset.get_absolute_url())
    return dataset


def job_of(dataset: Dataset, *states: str) -> Job:
    """Locked, after the projects whose rounds have a part in it."""
    if dataset.state != State.LABELLING or not dataset.job_id:
        raise Refusal(f"{dataset} is not being labelled.", 409)
    Project.objects.lock(
        *RoundJob.objects.filter(job=dataset.job_id).values_list("round__project", flat=True)
    )
    with transitions.locked(dataset.job_id) as job:
        if job.state not in states:
            raise Refusal(f"The labelling of {dataset} is {job.state}.", 409)
        return job


@transaction.atomic
def stop(dataset: Dataset) -> None:
    """Any round that awaits it stops too."""
    job, now = job_of(dataset, *Job.UNFINISHED), timezone.now()
    Asking.objects.filter(job=job).update(requested=False)
    RoundJob.objects.awaiting().filter(job=job).leave(
        Job.State.STOPPED, "requested", "Its labelling was stopped.", now
    )
    transitions.stop(job.pk, "requested", now)


@transaction.atomic
def resume(dataset: Dataset, max_cost: float | None) -> None:
    job = job_of(dataset, *Job.RESUMABLE)
    asking, spent = job.asking, job.cost() or 0
    if max_cost:
        naming.require_price(dataset.owner, asking.brief.model)
    if (max_cost and max_cost <= spent) or (
        job.cause == "cost" and (max_cost or 0) <= (asking.max_cost or 0)
    ):
        raise Refusal(f"It has cost {units.money(spent)}. Resume it with a higher cap.", 409, "max_cost")
    asking.requested, asking.max_cost = True, max_cost or asking.max_cost
    asking.only_sample &= job.cause != Asking.PREVIEW
    asking.save(update_fields=["requested", "max_cost", "only_sample"])
    transitions.resume(job.pk)


@transaction.atomic
def settle(dataset: Dataset) -> None:
    """Makes the dataset from the answers so far. The same request later makes another, from all the rows."""
    job = job_of(dataset, *Job.RESUMABLE)
    on_machine.keep_checkpoint(job)
    if not job.asking.replies.filter(problem="").exists():
        raise Refusal(f"{dataset} has no answer that can be used yet.", 409)
    Asking.objects.filter(job=job).update(enough=True, only_sample=False, requested=True)
    Dataset.objects.filter(pk=dataset.pk).update(key=None)
    transitions.again(job, "Finishing with the answers so far.")


def finish(dataset: Dataset) -> None:
    if dataset.state != State.LABELLING or not dataset.job:
        return
    asking, tally = dataset.job.asking, Tally()
    file = store.save(dataset.owner_id, "dataset.jsonl", map(dump_line, labelled(asking, tally)))
    report = Report(container="Prompts", shape=f"labelled by {asking.brief}", kind="chat")
    tally.fill(report)
    with transaction.atomic():
        waiting = Dataset.objects.filter(pk=dataset.pk, state=State.LABELLING)
        key = dataset.key if asking.brief.model.is_pinned else None
        if not waiting.update(state=State.READY, file=file, report=report.model_dump(), progress=1, key=key):
            store.release([file])
        wake.owner(dataset.owner_id)


def labelled(asking: Asking, tally: Tally) -> Iterator[Example]:
    for question in questions.of(asking, questions.rows_of(asking)):
        row, reply = question.row, question.reply
        if waits(question.turns):
            if not reply.is_usable:
                tally.leave_out(row["line"], reply.get_problem_display() or "the teacher was not asked")
                continue
            row.update(messages=[*question.turns, reply.turn], by=asking.brief.model.title)
            row.pop("text", None)
        tally.keep(row)  # type: ignore[arg-type]
        yield row  # type: ignore[misc]


@dataclass(frozen=True)
class Progress:
    done: int
    total: int
    cost: float | None
    expected_cost: float | None  # of all its rows, at the mean so far
    estimated: bool
    left_out: dict[str, int]  # prompts, by the reason


def progress(job: Job) -> Progress:
    asking, phase = job.asking, job.latest.phase
    final = asking.replies.filter(Q(problem="") | Q(tries__gte=MOST_TRIES))
    counts = dict(final.values_list("problem").annotate(Count("pk")))
    mean = final.aggregate(mean=Avg("cost"))["mean"]
    done = sum(counts.values())
    if phase and phase.unit == "rows" and job.state != Job.State.DONE:
        done = done + (phase.done or 0) if job.ready else max(done, phase.done or 0)
    return Progress(
        done=asking.size if job.state == Job.State.DONE and not asking.enough else min(done, asking.size),
        total=asking.size,
        cost=job.cost(),
        expected_cost=mean and mean * asking.size,
        estimated=asking.estimated,
        left_out={Reply.Problem(problem).label: count for problem, count in counts.items() if problem},
    )
