from collections.abc import Iterator
from functools import cached_property

from django.db import models
from django.urls import reverse
from pydantic import BaseModel

from machines.models import Job, StoredFile
from machines.models.typed import TypedJSON
from nodeagent.protocol.rows import Example, load_lines
from training.models.askings import Asking
from training.readers import Report
from webapp.accounts.models import OwnedQuerySet, User


class Form(BaseModel):
    """How an app asked the requests that rows were made of, in hashes."""

    left_out: str = ""  # the system prompt that they all had, and the rows lack
    schemas: list[str] = []  # with "" for none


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

    created_at = models.DateTimeField(auto_now_add=True)

    objects = OwnedQuerySet["Dataset"].as_manager()

    class Meta:
        ordering = ["-pk"]

    def __str__(self) -> str:
        return self.name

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

    def rows(self) -> Iterator[Example]:
        if self.file:
            with self.file.open() as file:
                yield from load_lines(iter(file.readline, b""))
