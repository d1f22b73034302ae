import math
from typing import Self

from django.db import models
from django.urls import reverse

from machines.models import Job
from machines.models.typed import TypedJSON
from nodeagent.protocol import units
from training.models.askings import Brief
from training.models.datasets import Dataset
from training.models.exams import Sitting
from training.models.members import SharedQuerySet
from training.models.projects import Project
from training.models.rounds import Examined, Round, links_with_jobs


class TrialQuerySet(SharedQuerySet["Trial"]):
    def with_entries(self) -> Self:
        entries = Entry.objects.select_related(
            "sitting__job", "sitting__judging", "round__sitting", "kept_sitting"
        )
        entries = entries.prefetch_related(links_with_jobs("round__links"))
        return self.select_related("project__owner", "exam").prefetch_related(
            models.Prefetch("entries", entries)
        )


class Trial(Examined):
    project = models.ForeignKey(Project, models.CASCADE, related_name="trials")
    datasets = models.ManyToManyField(Dataset, related_name="trials")
    exam_source = models.ForeignKey(Dataset, models.RESTRICT, null=True, related_name="examined_trials")
    guard = models.CharField(max_length=60, blank=True)  # that it sits, in place of the project's exam
    train_steps = models.IntegerField(null=True)
    prepared = models.BooleanField(default=False, db_index=True)
    reason = models.TextField(blank=True)  # why it could not be prepared

    objects = TrialQuerySet.as_manager()

    class Meta:
        ordering = ["-pk"]

    def __str__(self) -> str:
        return f"trial {self.pk}"

    def get_absolute_url(self) -> str:
        return reverse("trial", args=[self.pk])

    @property
    def state(self) -> str:
        states = {entry.state for entry in self.entries.all()}
        if not self.prepared or states & set(Job.UNFINISHED):
            return "running" if self.prepared and states != {"queued"} else "queued"
        return next(
            (state for state in ("cancelled", "done") if state in states and not self.reason), "failed"
        )

    @property
    def ranking(self) -> list["Entry"]:
        return sorted(self.entries.all(), key=lambda entry: entry.place)

    @property
    def winner(self) -> "Entry | None":
        """None until all have ended, and when nothing tells the best two apart."""
        best, *others = self.ranking
        decided = self.state == "done" and not (others and others[0].place == best.place)
        return best if decided and best.place[0] < math.inf else None

    @property
    def outcome(self) -> str:
        """Who has won, and by which figures."""
        if not (self.exam and (best := self.winner) and (won := best.deciding)):
            return "No student ranks first: the best have the same figures." if self.state == "done" else ""
        show, after = (
            self.exam.scoring.show,
            f" after {self.train_steps:,} steps" if won == best.trained else "",
        )
        sentence = f"{best} ranks first, with {show(won.score)}{after}"
        second = next(iter(self.ranking[1:]), None)
        if not (second and (lost := second.deciding) and lost.score is not None):
            return f"{sentence}."
        if lost.score != won.score:
            return f"{sentence}, against {show(lost.score)} for {second}."
        bits = (units.number(each.bits_per_byte, ".3f") for each in (won, lost))
        return f"{sentence}. So has {second}, and bits per byte decides: {' against '.join(bits)}."


class Entry(models.Model):
    """One student in a trial."""

    trial = models.ForeignKey(Trial, models.CASCADE, related_name="entries")
    student = models.CharField(max_length=300)
    revision = models.CharField(max_length=64, blank=True)
    parameters = models.BigIntegerField(null=True)
    family = models.CharField(max_length=64, blank=True)  # the student's `model_type`, if Hugging Face said
    adapter_of = models.ForeignKey(Round, models.SET_NULL, null=True, related_name="entries_of_adapter")
    adapter_round = models.BigIntegerField(null=True)  # that round's id, which outlasts it
    brief = TypedJSON(Brief)  # of an endpoint, which is named in place of a student
    present = models.BooleanField(default=False)  # the project's own student, or its live adapter
    sitting = models.ForeignKey(Sitting, models.RESTRICT, null=True, related_name="entries")
    round = models.ForeignKey(Round, models.SET_NULL, null=True, related_name="+")  # its short round
    # That round's sitting, from when the round is removed.
    kept_sitting = models.ForeignKey(Sitting, models.RESTRICT, null=True, related_name="+")

    class Meta:
        ordering = ["pk"]
        verbose_name_plural = "entries"

    def __str__(self) -> str:
        return (
            f"{self.student} with the adapter of round {self.adapter_round}"
            if self.adapter_round
            else self.student
        )

    @property
    def state(self) -> str:
        if not self.sitting:
            return "queued" if not self.trial.prepared else "failed" if self.trial.reason else "cancelled"
        job = self.sitting.last_job
        if job.settled_state != Job.State.DONE:
            return job.settled_state
        if self.round and self.round.status.state == "queued":
            return "running"
        return self.round.status.state if self.round else job.state

    @property
    def trained(self) -> Sitting | None:
        return self.round.sitting if self.round else self.kept_sitting

    @property
    def deciding(self) -> Sitting | None:
        """The sitting by which it is ranked: that after its short round, where there is one."""
        return self.trained if self.trained and self.trained.figures else self.sitting

    @property
    def place(self) -> tuple[float, float]:
        """Less is better. Bits per byte breaks ties, as at a score of zero."""
        if not (sitting := self.deciding) or sitting.score is None or not self.trial.exam:
            return math.inf, math.inf
        sign = 1 if self.trial.exam.scoring.unit else -1
        return sign * sitting.score, sitting.bits_per_byte or math.inf

    @property
    def size(self) -> int | None:
        """In parameters. Of a folder, only the machine that loaded it knows."""
        loaded = self.sitting.job.latest.loaded if self.sitting else None
        return loaded.parameters if loaded else self.parameters

    @property
    def reason(self) -> str:
        return (self.sitting.last_job.reason if self.sitting else "") or (
            self.round.status.reason if self.round else ""
        )
