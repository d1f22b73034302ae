from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime
from typing import Self

from django.db import models
from django.utils import timezone
from pydantic import BaseModel

from machines.models.files import StoredFile
from machines.models.fleet import Machine
from machines.models.typed import TypedJSON
from machines.needs import Needs
from nodeagent.protocol.events import Loaded, Phase, Step, Validation
from nodeagent.protocol.messages import Summary
from webapp.accounts.models import OwnedQuerySet, User


class Latest(BaseModel):
    """The newest event of each of these kinds, so that lists need no others."""

    phase: Phase | None = None
    loaded: Loaded | None = None
    step: Step | None = None
    validation: Validation | None = None


class JobQuerySet(OwnedQuerySet["Job"]):
    def placeable(self) -> Self:
        queued = self.filter(state="queued", ready=True, owner__is_active=True)
        return queued.exclude(kind__in=[Job.OUTSIDE, Job.CALLS])


class Job(models.Model):
    """Only `machines.jobs.transitions.enter` changes a job's state."""

    class State(models.TextChoices):
        QUEUED = "queued"
        RUNNING = "running"
        DONE = "done"
        FAILED = "failed"
        STOPPED = "stopped"
        CANCELLED = "cancelled"

    UNFINISHED = (State.QUEUED, State.RUNNING)
    RESUMABLE = (State.STOPPED, State.FAILED)
    OUTSIDE = "outside"  # the kind that an owner's own script runs: it is never placed, and never requeued
    CALLS = (
        "calls"  # the kind that the hub runs itself, by calling a service: it has charges, and no attempts
    )

    owner = models.ForeignKey(User, models.CASCADE, related_name="jobs")
    kind = models.CharField(max_length=16)
    title = models.CharField(max_length=300)
    url = models.CharField(max_length=300, blank=True)  # the page of what it is for
    spec = models.JSONField(default=dict)
    needs = TypedJSON(Needs)
    priority = models.SmallIntegerField(default=0)
    ready = models.BooleanField(default=True)  # false until its inputs exist
    briefing = models.IntegerField(default=0)  # counts the inputs that it has gained since

    state = models.CharField(max_length=16, choices=State, default=State.QUEUED, db_index=True)
    cause = models.CharField(max_length=32, blank=True)  # in a word, why it ended or waits
    reason = models.TextField(blank=True)  # the same, as a sentence
    stop_cause = models.CharField(max_length=32, blank=True)  # a stop that was asked for, and is under way
    ended_for = models.BigIntegerField(null=True)  # the one payer for whom it stops or fails, if not for all
    seconds_allowed = models.FloatField(null=True)
    first_attempt = models.IntegerField(default=1)  # time and setbacks count from the last Resume
    handled = models.BooleanField(default=True, db_index=True)  # false from an ending until its handler ran

    events_count = models.BigIntegerField(default=0)
    log_bytes = models.BigIntegerField(default=0)  # about what its events take in the database
    latest = TypedJSON(Latest)
    checkpoint_step = models.IntegerField(null=True)
    summary = TypedJSON(Summary)
    created_at = models.DateTimeField(auto_now_add=True)
    ended_at = models.DateTimeField(null=True)
    removed = models.BooleanField(default=False, db_index=True)  # only its events are left to delete

    objects = JobQuerySet.as_manager()

    def __str__(self) -> str:
        return self.title

    @property
    def is_silent(self) -> bool:
        """An owner's own script has let its lease lapse. Any other job would be back in the queue."""
        return self.state == self.State.RUNNING and self.cause == "silent"

    @property
    def settled_state(self) -> str:
        """An ending that is yet to be handled may still come to something else."""
        final = self.state == self.State.CANCELLED or (self.state == self.State.FAILED and not self.ended_for)
        return self.state if self.handled or final else self.State.RUNNING

    def output(self, name: str) -> StoredFile:
        return self.files.get(role=JobFile.Role.OUTPUT, name=name).file

    def checkpoints(self) -> "models.QuerySet[JobFile]":
        return self.files.filter(role=JobFile.Role.CHECKPOINT).select_related("file").order_by("-step")

    def seconds_left(self, now: datetime) -> float | None:
        if self.seconds_allowed is None:
            return None
        counted = [attempt for attempt in self.attempts.all() if attempt.number >= self.first_attempt]
        return self.seconds_allowed - sum(attempt.seconds(now) for attempt in counted)

    def cost(self, now: datetime | None = None) -> float | None:
        """Of the attempts on machines that had a price, and of calls that had one."""
        costs = [cost for each in self.payments if (cost := each.cost(now)) is not None]
        return sum(costs) if costs else None

    @property
    def payments(self) -> "list[Attempt] | list[Charge]":
        return list(self.charges.all()) if self.kind == self.CALLS else list(self.attempts.all())


class AttemptQuerySet(models.QuerySet["Attempt"]):
    def beside(self) -> Self:
        """Those that are on a device now without holding it."""
        return self.filter(state__in=["live", "lapsed"], shares_device=True)

    def beside_on(self, machines: Iterable[Machine]) -> dict[int, list["Attempt"]]:
        found = defaultdict(list)
        for attempt in self.beside().filter(machine__in=machines).select_related("job"):
            found[attempt.machine_id].append(attempt)
        return found


class Attempt(models.Model):
    class State(models.TextChoices):
        LIVE = "live"
        LAPSED = "lapsed"  # its lease ran out, and it may revive until another starts
        ENDED = "ended"

    job = models.ForeignKey(Job, models.CASCADE, related_name="attempts")
    number = models.IntegerField()
    machine = models.ForeignKey(Machine, models.RESTRICT, related_name="attempts")
    devices = models.JSONField()
    shares_device = models.BooleanField(default=False)
    trusted = models.BooleanField(default=False)  # its machine, when it began
    price = models.FloatField(null=True)  # its machine's, when it began
    # The job under which its cost is counted. Null for an attempt of format 1 that several rounds shared.
    payer = models.BigIntegerField(null=True, db_index=True)
    cost_allowed = models.FloatField(null=True)  # its part of the payer's cap
    state = models.CharField(max_length=16, choices=State, default=State.LIVE, db_index=True)
    outcome = models.CharField(max_length=16, blank=True)  # a result's, or "lost" or "cancelled"
    cause = models.CharField(max_length=32, blank=True)
    reason = models.TextField(blank=True)

    started_at = models.DateTimeField()
    seen_at = models.DateTimeField()
    expires_at = models.DateTimeField()
    ended_at = models.DateTimeField(null=True)
    metered_until = models.DateTimeField(null=True)  # later time is not charged; see `machines.jobs.metering`
    doubted_until = models.DateTimeField(null=True)  # only a message after this shows that its machine lives
    delivers_by = models.DateTimeField(null=True)  # its snapshot, once its meter has stopped for good

    events_count = models.BigIntegerField(default=0)
    first_step = models.IntegerField(null=True)
    last_step = models.IntegerField(null=True)
    progressed = models.BooleanField(default=False)  # it stored a checkpoint

    objects = AttemptQuerySet.as_manager()

    class Meta:
        ordering = ["number"]
        constraints = [
            models.UniqueConstraint(fields=["job", "number"], name="one_attempt_of_a_number"),
            models.UniqueConstraint(
                fields=["job"], condition=~models.Q(state="ended"), name="one_open_attempt"
            ),
        ]

    def __str__(self) -> str:
        return f"attempt {self.number} at {self.job}"

    def seconds(self, now: datetime | None = None) -> float:
        until = (now or timezone.now()) if self.state == self.State.LIVE else self.ended_at or self.seen_at
        return max(0, (min(until, self.metered_until or until) - self.started_at).total_seconds())

    def cost_left(self, now: datetime) -> float | None:
        return None if self.cost_allowed is None else self.cost_allowed - (self.cost(now) or 0)

    def cost(self, now: datetime | None = None) -> float | None:
        return None if self.price is None else self.price * self.seconds(now) / 3600


class Charge(models.Model):
    """What a job's calls to a service have cost one payer."""

    job = models.ForeignKey(Job, models.CASCADE, related_name="charges", db_index=False)
    payer = models.BigIntegerField(db_index=True)
    amount = models.FloatField(default=0)
    promised = models.FloatField(default=0)  # its part of the payer's cap, while the job runs

    class Meta:
        constraints = [models.UniqueConstraint(fields=["job", "payer"], name="one_charge_for_a_payer")]

    def __str__(self) -> str:
        return f"calls of {self.job}"

    def cost(self, now: datetime | None = None) -> float:
        return self.amount


class Event(models.Model):
    job = models.ForeignKey(Job, models.CASCADE, related_name="events", db_index=False)
    number = models.BigIntegerField()  # in the order of commit; only the log's cap leaves gaps
    attempt_number = models.IntegerField(null=True)
    kind = models.CharField(max_length=16)
    at = models.DateTimeField()
    text = models.TextField(blank=True)
    step = models.IntegerField(null=True)
    value = models.FloatField(null=True)
    data = models.JSONField(default=dict)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["job", "number"], name="one_event_of_a_number")]
        indexes = [models.Index(fields=["job", "kind", "attempt_number", "step", "value"])]

    def __str__(self) -> str:
        return self.text or self.kind


class JobFile(models.Model):
    class Role(models.TextChoices):
        INPUT = "input"
        OUTPUT = "output"
        CHECKPOINT = "checkpoint"

    job = models.ForeignKey(Job, models.CASCADE, related_name="files")
    role = models.CharField(max_length=16, choices=Role)
    name = models.CharField(max_length=100)
    file = models.ForeignKey(StoredFile, models.RESTRICT, related_name="+")
    step = models.IntegerField(default=0)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["job", "role", "name"], name="one_file_of_a_name")]

    def __str__(self) -> str:
        return self.name
