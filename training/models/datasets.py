from collections.abc import Iterator
from functools import cached_property
from typing import Any

from django.db import models
from django.db.models import Q
from django.urls import reverse
from pydantic import BaseModel

from machines.models import Job, StoredFile
from machines.models.typed import TypedJSON
from nodeagent.protocol.rows import Example, load_lines
from training.models.askings import Asking
from training.models.members import SharedQuerySet, projects_of
from training.readers import Report
from webapp.accounts.models import User


class Form(BaseModel):
    """How an app asked the requests that rows were made of, in hashes."""

    left_out: str = ""  # the system prompt that they all had, and the rows lack
    schemas: list[str] = []  # with "" for none


class DatasetQuerySet(SharedQuerySet["Dataset"]):
    owner_field = "owner"

    def shared_with(self, user: User, **how: Any) -> Q:
        ordinary = Q(project__in=projects_of(user, **how), dataset__requests_of=None)
        reached = Q(project__owner=user) | ordinary | Q(project__in=projects_of(user, requests=True, **how))
        return Q(pk__in=Dataset.projects.through.objects.filter(reached).values("dataset"))


class Dataset(models.Model):
    """Its rows never change once a round or trial uses it."""

    class State(models.TextChoices):
        IMPORTING = "importing"
        UNCLEAR = "unclear", "needs columns"
        UNCONFIRMED = "unconfirmed", "needs confirming"
        UNLABELLED = "unlabelled", "waits for answers"
        LABELLING = "labelling"  # whether its job is going or not
        READY = "ready"
        FAILED = "failed"

    owner = models.ForeignKey(User, models.CASCADE, related_name="+")
    name = models.CharField(max_length=255)
    source = models.ForeignKey(StoredFile, models.RESTRICT, null=True, related_name="+")  # as it was brought
    remote = models.CharField(max_length=255, blank=True)  # hf:OWNER/NAME:SPLIT, to fetch the source from
    mapping = models.JSONField(default=dict)
    usual_mapping = models.JSONField(
        default=dict
    )  # a project's, for when none is given and its columns are there
    accept_skipped = models.BooleanField(default=False)

    state = models.CharField(max_length=16, choices=State, default=State.IMPORTING, db_index=True)
    progress = models.FloatField(default=0)
    reason = models.TextField(blank=True)
    columns = models.JSONField(default=list)
    file = models.ForeignKey(StoredFile, models.RESTRICT, null=True, related_name="+")  # normalised
    report = models.JSONField(null=True)
    # Of one that a teacher labels: its job, its prompts, and the hash by which a repeat finds it.
    job = models.OneToOneField(Job, models.RESTRICT, null=True, related_name="dataset")
    origin = models.ForeignKey("self", models.SET_NULL, null=True, related_name="labelled")
    key = models.CharField(max_length=64, unique=True, null=True)
    # Of one that is made of a project's requests.
    requests_of = models.ForeignKey("training.Project", models.SET_NULL, null=True, related_name="datasets")
    form = TypedJSON(Form)
    # Of one that is an edit of another. `changes` has rows before and after, and until then the plan.
    version = models.IntegerField(default=1)
    parent = models.ForeignKey("self", models.SET_NULL, null=True, related_name="versions")
    changes = models.ForeignKey(StoredFile, models.RESTRICT, null=True, related_name="+")
    fixes = models.ForeignKey("self", models.SET_NULL, null=True, related_name="+")
    edited_by = models.ForeignKey(User, models.SET_NULL, null=True, related_name="+")
    # The project whose exams it has yet to correct.
    corrects = models.ForeignKey("training.Project", models.SET_NULL, null=True, related_name="+")

    projects = models.ManyToManyField("training.Project", related_name="data")  # whose members may see it
    digest = models.CharField(max_length=64, blank=True)  # of its rows' content, once that has been needed

    created_at = models.DateTimeField(auto_now_add=True)

    objects = DatasetQuerySet.as_manager()

    class Meta:
        ordering = ["-pk"]

    def __str__(self) -> str:
        return f"{self.name}, version {self.version}" if self.version > 1 else self.name

    def get_absolute_url(self) -> str:
        return reverse("dataset", args=[self.pk])

    @property
    def shown_state(self) -> str:
        """A labelling that has stopped or failed says so."""
        halted = self.state == self.State.LABELLING and self.job and self.job.settled_state in Job.RESUMABLE
        return self.job.state if halted and self.job else self.state

    @property
    def state_label(self) -> str:
        if self.job and self.job.cause == Asking.PREVIEW:
            return "sample"
        return self.get_state_display().lower() if self.shown_state == self.state else self.shown_state

    @property
    def can_be_labelled(self) -> bool:
        """Raw text can be taken as prompts."""
        is_text = self.state == self.State.READY and self.findings.kind == "text"
        return is_text or self.state == self.State.UNLABELLED

    @cached_property
    def findings(self) -> Report:
        return Report.model_validate(self.report)

    @cached_property
    def users(self) -> list[models.Model]:
        """The rounds and trials that train on it or are examined by it."""
        rounds, trials = (
            self.rounds.all() | self.examined_rounds.all(),
            self.trials.all() | self.examined_trials.all(),
        )
        return [*rounds.distinct(), *trials.distinct()]

    def lines(self) -> Iterator[bytes]:
        if self.file:
            with self.file.open() as file:
                yield from iter(file.readline, b"")

    def rows(self) -> Iterator[Example]:
        return load_lines(self.lines())

    def changed_rows(self) -> Iterator[dict[str, Any]]:
        if self.changes:
            with self.changes.open() as file:
                yield from load_lines(iter(file.readline, b""))

    def newest(self, project: models.Model) -> "Dataset":
        """Of itself and the versions that have been made from it in this project."""
        later = self.versions.filter(projects=project.pk or 0, state=self.State.READY).first()
        return later.newest(project) if later else self

    def lineage(self) -> Iterator["Dataset"]:
        """Itself, and then the versions that it was made from."""
        version: Dataset | None = self
        while version:
            yield version
            version = version.parent


class Edit(models.Model):
    """A change to one row, which its maker has yet to save in a new version."""

    dataset = models.ForeignKey(Dataset, models.CASCADE, related_name="edits")
    by = models.ForeignKey(User, models.CASCADE, related_name="+")
    row = models.IntegerField()  # its place in the dataset, from zero
    after = models.TextField(blank=True)  # as JSON; empty if the row is to go

    class Meta:
        constraints = [models.UniqueConstraint(fields=["dataset", "by", "row"], name="one_edit_of_a_row")]

    def __str__(self) -> str:
        return f"edit of row {self.row + 1}"
