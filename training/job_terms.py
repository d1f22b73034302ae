"""Where each kind of job may run, and at whose cost: worked out from whoever awaits it at this moment."""

from collections import defaultdict
from dataclasses import replace
from functools import cache
from itertools import chain

from django.db.models import Q

from machines.models import Attempt, Device, Job, Machine
from machines.needs import Terms
from nodeagent.protocol.specs import Student
from training.models import Asking, Export, Replica, Round, RoundJob, Sitting

ByJob = dict[int, list[Terms]]


def of_round(round: Round) -> Terms:
    chosen = round.options
    return Terms(
        payer=round.job_id,
        cap=chosen.max_cost and max(0, chosen.max_cost - shared_cost(round)),
        unpriced_is_free=bool(chosen.max_cost) and any(each.model.endpoint for each in round.asked),
        machine=chosen.machine,
        launch=chosen.launch,
        launched_for=round.job_id,
        began_on_gpu=round.job.needs.began_on_gpu,
        allow_cpu=chosen.allow_cpu,
    )


def shared_cost(round: Round) -> float:
    """Format 1 has attempts with no payer, which count in the cost of every round that shared them."""
    shared = Attempt.objects.filter(payer=None, job__links__round=round, job__links__reused=False)
    return sum(attempt.cost() or 0 for attempt in shared)


def whereabouts(owner_id: int, student: str, adapter_id: int | None = None) -> Terms:
    """Any machine can fetch a student from Hugging Face. A folder is on the machines that have loaded it.
    The one that its round named is taken on trust only until some machine has."""
    if not Student(id=student).is_folder:
        return Terms()
    loaded = Attempt.objects.filter(Q(progressed=True) | Q(outcome="done"), job__owner=owner_id)
    loaded = loaded.filter(Q(job__round__student=student) | Q(job__sitting__student=student))
    proven = frozenset(loaded.values_list("machine", flat=True))
    rounds = Round.objects.filter(project__owner=owner_id, student=student)
    source = (rounds.filter(adapter=adapter_id).first() if adapter_id else None) or rounds.first()
    named = source.options.machine if source else ""
    machines = Machine.objects.active().filter(owner=owner_id, name=named.rpartition("/")[2])
    trusted = named and (machines.filter(pk__in=proven) if proven else machines).exists()
    return Terms(machine=named if trusted else "", proven=proven)


def of_training(jobs: list[Job]) -> ByJob:
    rounds = {
        link.job_id: link.round for link in RoundJob.objects.filter(job__in=jobs).select_related("round__job")
    }
    return {
        pk: [replace(of_round(round), share=1 if pk == round.job_id else round.search.share)]
        for pk, round in rounds.items()
    }


def of_sittings(jobs: list[Job]) -> ByJob:
    sittings = Sitting.objects.filter(job__in=jobs).values_list("job", "student", "adapter")
    found = of_shared(jobs, {job: (student, adapter) for job, student, adapter in sittings}, {})
    for job in (job for job in jobs if job.needs.trusted):  # its round's own machine may never be
        anywhere = {"machine": "", "launch": "", "began_on_gpu": False, "proven": frozenset[int]()}
        found[job.pk] = [replace(terms, **anywhere) for terms in found[job.pk]]  # type: ignore[arg-type]
    return found


def of_askings(jobs: list[Job]) -> ByJob:
    askings = list(Asking.objects.filter(job__in=jobs))
    models = {each.job_id: (each.brief.model.student, each.adapter_id) for each in askings}
    return of_shared(jobs, models, {each.job_id: own_cap(each) for each in askings if each.requested})


def own_cap(asking: Asking) -> float | None:
    """A labelling's cap is on all that it has cost, also where a round has paid."""
    by_others = (each.cost() or 0 for each in asking.job.payments if each.payer != asking.job_id)
    return asking.max_cost and max(0, asking.max_cost - sum(by_others))


def of_shared(
    jobs: list[Job], models: dict[int, tuple[str, int | None]], caps: dict[int, float | None]
) -> ByJob:
    """By job, `models` has the student and adapter that answer, and `caps` the cap of an owner's request."""
    found: ByJob = defaultdict(list)
    rounds, owners, where = defaultdict(list), {job.pk: job.owner_id for job in jobs}, cache(whereabouts)
    for link in RoundJob.objects.awaiting().filter(job__in=jobs).select_related("round__job"):
        rounds[link.job_id].append(link.round)
    caps = dict.fromkeys(chain(*Sitting.objects.wanting(jobs).values_list("job", "judging"))) | caps
    for pk, (student, adapter_id) in models.items():
        folder = where(owners[pk], student, adapter_id)
        for round in rounds[pk]:
            terms = replace(of_round(round), proven=folder.proven)
            if round.student != student and folder != Terms():  # the live adapter's lies elsewhere
                terms = replace(terms, machine=folder.machine)
            found[pk].append(terms)
        if pk in caps:
            found[pk].append(replace(folder, cap=caps[pk]))
    return found


def of_exports(jobs: list[Job]) -> ByJob:
    """An export is no part of its round's cost, but may use the machine that was launched for that."""
    exports = Export.objects.filter(job__in=jobs).select_related("round__project")
    return {
        each.job_id: [
            replace(
                whereabouts(each.round.project.owner_id, each.round.student, each.adapter_id),
                launched_for=each.round.job_id,
            )
        ]
        for each in exports
    }


def of_chat(owner_id: int, student: str) -> Terms:
    """Somebody is waiting, so it does not queue for a busy machine that has loaded the folder."""
    terms = whereabouts(owner_id, student)
    free = Device.objects.filter(machine__in=terms.proven, offered=True, attempt=None)
    return replace(terms, proven=frozenset(free.values_list("machine", flat=True)))


def of_chats(jobs: list[Job]) -> ByJob:
    named = dict(Replica.objects.filter(job__in=jobs).exclude(machine="").values_list("job", "machine"))
    return {
        job.pk: [
            Terms(machine=named[job.pk])
            if job.pk in named
            else of_chat(job.owner_id, job.spec["student"]["id"])
        ]
        for job in jobs
        if job.ready
    }
