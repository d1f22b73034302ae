"""Has a merged file sit the project's exam through llama-server, beside the adapter that it was made from."""

from dataclasses import replace

from django.db import transaction

from machines import wake
from machines.models import Job
from nodeagent.protocol.shapes import Shape
from training.exams import evidence, sittings
from training.models import Export, Round


def export_ended(job: Job) -> None:
    if job.state == Job.State.DONE:
        begin(job.export)


def begin(export: Export) -> None:
    """On the project's present exam. The sitting waits for a machine that has llama.cpp."""
    round, merged = export.round, export.files.get("merged-gguf")
    if not (merged and (exam := round.project.exam)) or export.adapter != round.adapter:
        return
    adapter = replace(sittings.of_round(round), shape=Shape())  # a file holds no answer to anything
    label = f"{adapter.label} as {export.quant.upper()}"
    file = replace(adapter, label=label, gguf=merged, habits=export.job.summary.habits)
    with transaction.atomic():
        Round.objects.locked(round)
        earlier = Export.objects.get(pk=export.pk).proof
        export.rival, export.proof = sittings.request(exam, adapter, by=round), sittings.request(exam, file)
        export.dropped = export.dropped if earlier == export.proof else None
        export.save(update_fields=["rival", "proof", "dropped"])
        if earlier and earlier != export.proof:
            sittings.discard(earlier)
        wake.job(round.job_id)
    judge(Export.objects.get(pk=export.pk))


def judge(export: Export) -> None:
    if export.proof and export.rival and export.proof.figures and export.rival.figures:
        dropped = evidence.compare(export.proof, export.rival).verdict == "worse"
        Export.objects.filter(pk=export.pk, proof=export.proof).update(dropped=dropped)
