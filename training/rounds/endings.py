"""What follows when one of a round's jobs ends. Each handler may run again, and then changes nothing."""

from django.db import transaction
from safetensors import SafetensorError

from machines import wake
from machines.files import store
from machines.jobs import endings
from machines.models import Job
from nodeagent.protocol import adapter, checkpoint
from nodeagent.protocol.specs import ADAPTER
from training.exams import evidence, sittings
from training.exports import making, proving
from training.models import Round
from training.rounds import costs

KEPT = ["adapter", "partial", "adapter_step", "revision", "parameters", "family"]


@endings.handles("train")
def training_ended(job: Job) -> None:
    round = job.round
    loaded = job.latest.get("loaded", {})
    round.parameters = loaded.get("parameters") or round.parameters
    round.family = loaded.get("family", "")[:64] or round.family
    if job.state == Job.State.DONE:
        keep_adapter(round)
        if round.exam:
            examine(round)
        if not round.options.get("no_gguf"):
            making.offer(round, None)
    elif job.state in Job.RESUMABLE:
        keep_partial_adapter(round)


def keep_adapter(round: Round) -> None:
    earlier = round.adapter
    round.adapter, round.partial = round.job.output(ADAPTER), False
    round.adapter_step, round.revision = round.job.summary["step"], round.job.summary["revision"]
    round.save(update_fields=KEPT)
    store.release([earlier])


def keep_partial_adapter(round: Round) -> None:
    """From the newest whole checkpoint, so that no machine is needed, not even the one that was lost."""
    for saved in round.job.checkpoints():
        if not store.is_whole(saved.file):
            continue
        try:
            with store.on_disk(saved.file) as path:
                header, tensors = checkpoint.load(path)
        except (SafetensorError, ValueError):
            continue
        earlier = round.adapter
        round.adapter = store.save(round.job.owner_id, ADAPTER, adapter.stream(header, tensors))
        round.partial, round.revision = True, header.identity.revision
        round.adapter_step = adapter.kept_step(header)
        round.save(update_fields=KEPT)
        store.release([earlier])
        return


def examine(round: Round) -> None:
    """Has the adapter sit the round's exam, beside what it must beat."""
    assert round.exam
    with transaction.atomic():
        round.baseline = sittings.ensure(round.exam, sittings.rival(round), near=round.job)
        round.sitting = sittings.ensure(round.exam, sittings.of_round(round), near=round.job)
        round.save(update_fields=["baseline", "sitting"])
        if cap := round.options.get("max_cost"):
            costs.share_cap(cap, round.jobs, [job for job in round.jobs[1:] if job.state == Job.State.QUEUED])
        wake.job(round.job_id)
    note_verdict(Round.objects.get(pk=round.pk))


@endings.handles("exam")
def sitting_ended(job: Job) -> None:
    if job.state == Job.State.DONE:
        sittings.score(job.sitting)
        for round in job.sitting.rounds.all() | job.sitting.rival_rounds.all():
            note_verdict(round)
        for export in job.sitting.proven_exports.all() | job.sitting.rival_exports.all():
            proving.judge(export)


def note_verdict(round: Round) -> None:
    if round.sitting and round.baseline and round.sitting.figures and round.baseline.figures:
        word = evidence.compare(round.sitting, round.baseline).verdict
        Round.objects.filter(pk=round.pk).update(
            verdict="cannot tell" if round.partial and word == "better" else word
        )
