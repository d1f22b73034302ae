from typing import Self

from django.db import models
from django.utils import timezone

from machines.models import Job, JobFile, StoredFile
from nodeagent.protocol import exporting
from training.models.exams import Sitting
from training.models.members import SharedQuerySet
from training.models.rounds import Round

# What each download is called by those who ask for it, and by the job that makes it.
KINDS = {
    "gguf": exporting.ADAPTER_GGUF,
    "merged-gguf": exporting.MERGED_GGUF,
    "modelfile": exporting.MODELFILE,
    "ollama": exporting.OLLAMA_REQUEST,
}


class ExportQuerySet(SharedQuerySet["Export"]):
    owner_field, project_field = "round__project__owner", "round__project"

    def with_files(self) -> Self:
        related = self.select_related("job", "round__project", "proof__job", "proof__exam", "rival__job")
        return related.prefetch_related("job__files__file")


class Export(models.Model):
    round = models.ForeignKey(Round, models.RESTRICT, related_name="exports")
    adapter = models.ForeignKey(StoredFile, models.RESTRICT, related_name="+")  # a partial one is replaced
    quant = models.CharField(max_length=16, blank=True)  # of the merged file; empty for the adapter alone
    name = models.CharField(max_length=100)  # of its files, without their endings
    job = models.OneToOneField(Job, models.RESTRICT, related_name="export")
    proof = models.ForeignKey(Sitting, models.RESTRICT, null=True, related_name="proven_exports")
    # The adapter's own sitting of the same exam, and whether the file scored significantly worse.
    rival = models.ForeignKey(Sitting, models.RESTRICT, null=True, related_name="rival_exports")
    dropped = models.BooleanField(null=True)
    used_at = models.DateTimeField(default=timezone.now)

    objects = ExportQuerySet.as_manager()

    class Meta:
        ordering = ["pk"]
        constraints = [
            models.UniqueConstraint(fields=["round", "adapter", "quant"], name="one_export_of_a_kind")
        ]

    def __str__(self) -> str:
        return (
            f"{self.quant.upper()} export of round {self.round_id}"
            if self.quant
            else f"GGUF adapter of round {self.round_id}"
        )

    @property
    def state(self) -> str:
        return self.job.settled_state

    @property
    def jobs(self) -> list[Job]:
        return [self.job, *(job for sitting in (self.proof, self.rival) if sitting for job in sitting.jobs)]

    @property
    def files(self) -> dict[str, StoredFile]:
        """By the kind of download."""
        made = {each.name: each.file for each in self.job.files.all() if each.role == JobFile.Role.OUTPUT}
        return {kind: made[name] for kind, name in KINDS.items() if name in made}

    def file_name(self, kind: str) -> str:
        return self.name + {"modelfile": ".Modelfile", "ollama": ".json"}.get(kind, ".gguf")

    @property
    def verification(self) -> str:
        return "not verified" if self.dropped is None else "significant drop" if self.dropped else "verified"

    @property
    def proving(self) -> bool:
        """Whether a proof will come without anyone's help."""
        stuck = any(
            job.cause == "no_machine" or job.settled_state not in (*Job.UNFINISHED, "done")
            for job in self.jobs
        )
        return bool(self.proof) and self.dropped is None and not stuck

    @property
    def why_unverified(self) -> str:
        if self.dropped is not None or self.state != Job.State.DONE:
            return ""
        if not self.quant:
            return "Only a merged file sits the exam."
        if not self.proof:
            return "The project had no exam for it to sit."
        if self.proof.job.cause == "no_machine":
            return f"It sits the exam when a machine has llama.cpp. {self.proof.job.reason}"
        return next((job.reason for job in self.jobs if job.reason), "It is sitting the exam.")


class Publication(models.Model):
    """A round's files, sent to a repository on Hugging Face."""

    class State(models.TextChoices):
        SENDING = "sending"
        DONE = "done"
        FAILED = "failed"

    round = models.ForeignKey("training.Round", models.CASCADE, related_name="publications")
    repository = models.CharField(max_length=200)
    public = models.BooleanField()
    state = models.CharField(max_length=16, choices=State, default=State.SENDING, db_index=True)
    reason = models.TextField(blank=True)  # what it is sending, or why it failed
    url = models.CharField(max_length=500, blank=True)
    files = models.JSONField(default=list)  # the names that the hub has put there
    at = models.DateTimeField(auto_now=True)

    class Meta:
        ordering = ["pk"]
        constraints = [models.UniqueConstraint(fields=["round", "repository"], name="one_publication_there")]

    def __str__(self) -> str:
        return f"hf:{self.repository}"
