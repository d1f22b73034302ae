from functools import cached_property
from typing import Any, Self

from django.db import models
from django.db.models import Q
from django.urls import reverse

from machines.models import Job, StoredFile
from machines.models.typed import TypedJSON
from nodeagent.protocol.rows import ExamRow, load_lines
from nodeagent.protocol.scorers import PREFERENCE, SCORERS, Scorer
from nodeagent.protocol.specs import ANSWERS, Answer
from training.models.askings import Brief
from training.models.members import SharedQuerySet
from webapp.accounts.models import User


class Exam(models.Model):
    """Its rows, scorer, judge and answer limit are its identity, and never change."""

    project = models.ForeignKey("training.Project", models.CASCADE, related_name="exams")
    version = models.IntegerField(null=True)  # null for a dataset's own rows, sat to find wrong labels
    dataset = models.ForeignKey("training.Dataset", models.SET_NULL, null=True, related_name="checks")
    of_requests = models.BooleanField(default=False)  # that dataset is
    guard = models.CharField(max_length=60, blank=True)  # its name, if it is one
    file = models.ForeignKey(StoredFile, models.RESTRICT, related_name="+")
    # Each row's id and line, which are no part of its identity.
    origins = models.ForeignKey(StoredFile, models.RESTRICT, null=True, related_name="+")
    scorer = models.CharField(max_length=16)
    judge = TypedJSON(Brief)
    answer_limit = models.IntegerField()
    source = models.CharField(max_length=255, blank=True)  # the name of its file; empty if it was drawn
    row_count = models.IntegerField()
    group_count = models.IntegerField()
    labelled_by = models.CharField(max_length=1000, blank=True)  # the models that gave any of its references
    longest_row = models.IntegerField()  # in bytes
    removed_tries = models.IntegerField(default=0)  # rounds that sat it and were removed; they still count
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        ordering = ["-version"]
        constraints = [models.UniqueConstraint(fields=["project", "version"], name="one_exam_of_a_version")]

    def __str__(self) -> str:
        if self.version is None:
            return f"the rows of {self.source}"
        return f"guard {self.guard}" if self.guard else f"exam {self.version}"

    @property
    def kind(self) -> str:
        return "guard" if self.guard else "preferences" if self.compares else "main"

    @property
    def compares(self) -> bool:
        return self.scorer == PREFERENCE

    @property
    def scoring(self) -> Scorer:
        return SCORERS[self.scorer]

    @property
    def is_agreement(self) -> bool:
        """A score against a model's answers is never accuracy."""
        return bool(self.labelled_by) and not self.scoring.weigh

    @property
    def measure(self) -> str:
        label = f"{self.scoring.label} ({self.judge})" if self.judge else self.scoring.label
        if self.is_agreement:
            return f"Agreement with {self.labelled_by}, by {label[0].lower()}{label[1:]},"
        return label

    @cached_property
    def rows(self) -> list[ExamRow]:
        with self.file.open() as file:
            rows = list(load_lines(iter(file.readline, b"")))
        if self.origins and self.origins.is_there:
            with self.origins.open() as file:
                return [
                    row | origin
                    for row, origin in zip(rows, load_lines(iter(file.readline, b"")), strict=True)
                ]
        return rows


class SittingQuerySet(SharedQuerySet["Sitting"]):
    owner_field, project_field = "exam__project__owner", "exam__project"

    def shared_with(self, user: User, **how: Any) -> Q:
        of_traffic = Q(exam__of_requests=True)
        return super().shared_with(user, **how) & ~of_traffic | super().shared_with(
            user, requests=True, **how
        )

    def wanting(self, jobs: list[Job]) -> Self:
        """Those with one of these jobs that a request or a trial awaits, whatever their rounds do."""
        return self.filter(
            Q(requested=True) | Q(entries__isnull=False), Q(job__in=jobs) | Q(judging__in=jobs)
        )


class Sitting(models.Model):
    exam = models.ForeignKey(Exam, models.CASCADE, related_name="sittings")
    student = models.CharField(max_length=300)
    revision = models.CharField(max_length=64, blank=True)
    adapter = models.ForeignKey(StoredFile, models.RESTRICT, null=True, related_name="+")
    system = models.TextField(blank=True)
    runtime = models.CharField(max_length=64, default="transformers")
    # A hash of all the above. Null once the sitting is not to be reused.
    key = models.CharField(max_length=64, unique=True, null=True)
    label = models.CharField(max_length=320)
    job = models.OneToOneField(Job, models.RESTRICT, related_name="sitting")
    judging = models.OneToOneField(Job, models.RESTRICT, null=True, related_name="judged")  # after `job`
    # For what is live, the gate or a proof, so it always goes on.
    requested = models.BooleanField(default=False)
    score = models.FloatField(null=True)
    figures = models.JSONField(null=True)

    objects = SittingQuerySet.as_manager()

    def __str__(self) -> str:
        return self.label

    def get_absolute_url(self) -> str:
        return reverse("sitting", args=[self.pk])

    @property
    def bits_per_byte(self) -> float | None:
        return (self.figures or {}).get("bits_per_byte")

    @property
    def seconds_per_thousand(self) -> float | None:
        return 1000 / rate if (rate := self.job.summary.rows_per_second) else None

    @property
    def who(self) -> str:
        if self.adapter_id or self.label == self.student:
            return self.label
        return f"{self.label} ({self.student.rpartition('/')[2][:100]})"

    @property
    def jobs(self) -> list[Job]:
        return [self.job, self.judging] if self.judging else [self.job]

    @property
    def last_job(self) -> Job:
        """The one that says how the sitting stands."""
        return self.jobs[-1]

    @staticmethod
    def of(job: Job) -> "Sitting":
        return job.judged if hasattr(job, "judged") else job.sitting

    @cached_property
    def answers(self) -> list[Answer]:
        """One for each row of the exam. A sitting of format 1 may lack some, which count as unanswered."""
        with self.job.output(ANSWERS).open() as file:
            given = {
                answer.row: answer for answer in map(Answer.model_validate_json, iter(file.readline, b""))
            }
        return [given.get(row) or Answer(row=row, stopped=False) for row in range(self.exam.row_count)]


class Mark(models.Model):
    """One row's score in one sitting."""

    sitting = models.ForeignKey(Sitting, models.CASCADE, related_name="marks", db_index=False)
    row = models.IntegerField()  # its place in the exam, from zero
    value = models.FloatField(null=True)  # null where the scorer has nothing to go by
    reason = models.TextField(blank=True)  # a judge's

    class Meta:
        constraints = [models.UniqueConstraint(fields=["sitting", "row"], name="one_mark_of_a_row")]

    def __str__(self) -> str:
        return f"mark of row {self.row + 1}"


class Choice(models.Model):
    """Which of two answers to one row a person found better, without knowing whose they were."""

    first = models.ForeignKey(Sitting, models.CASCADE, related_name="+")  # the older of the two
    second = models.ForeignKey(Sitting, models.CASCADE, related_name="+")
    row = models.IntegerField()
    by = models.ForeignKey(User, models.CASCADE, related_name="+")
    gain = models.SmallIntegerField()  # 1 for the second, -1 for the first, 0 for neither
    at = models.DateTimeField(auto_now=True)

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["first", "second", "row", "by"], name="one_choice_of_a_person")
        ]

    def __str__(self) -> str:
        return f"choice on row {self.row + 1}"
