"""The requests that a project keeps, with their feedback, and the schedule on which it learns from them."""

import json
from typing import Any

from django.db import models
from django.urls import reverse

from nodeagent.protocol.rows import Message
from training.models.datasets import Dataset
from training.models.members import SharedQuerySet
from training.models.projects import Project
from training.models.rounds import Round
from webapp.accounts.models import User

UNRANKED = 2.0


def turn(text: str) -> Message | None:
    return json.loads(text) if text else None


class KeptRequestQuerySet(SharedQuerySet["KeptRequest"]):
    def shared_with(self, user: User, **how: Any) -> models.Q:
        return super().shared_with(user, requests=True, **how)


class KeptRequest(models.Model):
    """Its turns and answers are JSON as text, since that may spell a NUL."""

    class Feedback(models.TextChoices):
        NONE = ""
        WAITING = "waiting"  # an app's, which counts for nothing until someone in the project accepts it
        ACCEPTED = "accepted"

    project = models.ForeignKey(Project, models.CASCADE, related_name="requests", db_index=False)
    uid = models.CharField(max_length=200, db_index=True)  # the completion's id, which a teacher may repeat
    at = models.DateTimeField()
    token = models.BigIntegerField(null=True)  # the app's
    asked = models.TextField()  # `messages`, and any `tools`
    prompt = models.TextField()  # its last turn
    # Hashes of what was sent, before any masking: all that is asked, the system prompt, and the schema.
    key = models.CharField(max_length=16)
    system = models.CharField(max_length=16)
    schema = models.CharField(max_length=16)

    by_teacher = models.BooleanField()  # the app got the teacher's answer
    teacher = models.CharField(max_length=300, blank=True)
    teacher_answer = models.TextField(blank=True)
    round = models.BigIntegerField(null=True)
    adapter_answer = models.TextField(blank=True)
    confidence = models.FloatField(null=True)
    agrees = models.BooleanField(null=True)
    # Less comes first: the confidence, less two where the answers disagree.
    rank = models.FloatField(default=UNRANKED)
    drawn = models.BooleanField(default=False)  # the teacher got it whatever it was, so it may be examined on
    has_secret = models.BooleanField(default=False)

    feedback = models.CharField(max_length=16, choices=Feedback, blank=True)
    good = models.BooleanField(null=True)  # of the answer that the app got
    correction = models.TextField(blank=True)
    accepted_by = models.ForeignKey(User, models.SET_NULL, null=True, related_name="+", db_index=False)

    fresh = models.BooleanField(default=False)  # it has a label that no dataset has taken
    dataset = models.BigIntegerField(null=True)  # the first that took it; each later one has it too
    size = models.IntegerField()

    objects = KeptRequestQuerySet.as_manager()

    class Meta:
        verbose_name = "request"
        indexes = [
            models.Index(fields=["project", "id"]),
            models.Index(fields=["project", "feedback", "rank", "-id"]),
            models.Index(
                fields=["project", "id"], condition=models.Q(has_secret=True), name="secret_requests"
            ),
        ]

    def __str__(self) -> str:
        return f"request {self.pk}"

    def get_absolute_url(self) -> str:
        return reverse("request", args=[self.pk])

    @property
    def question(self) -> dict[str, Any]:
        return json.loads(self.asked)

    @property
    def teacher_turn(self) -> Message | None:
        return turn(self.teacher_answer)

    @property
    def adapter_turn(self) -> Message | None:
        return turn(self.adapter_answer)

    @property
    def corrected_turn(self) -> Message | None:
        return turn(self.correction)

    @property
    def given_turn(self) -> Message | None:
        return self.teacher_turn if self.by_teacher else self.adapter_turn


class Forgotten(models.Model):
    """A request that was deleted after a dataset had taken it. Later datasets leave it out."""

    project = models.ForeignKey(Project, models.CASCADE, related_name="forgotten")
    key = models.CharField(max_length=16)
    dataset = models.BigIntegerField()  # the project's newest at the time

    def __str__(self) -> str:
        return self.key


class Schedule(models.Model):
    project = models.OneToOneField(Project, models.CASCADE, related_name="schedule")
    cron = models.CharField(max_length=200)
    min_rows = models.IntegerField()
    options = models.JSONField(default=dict)  # those fields of a new round that were given
    next_at = models.DateTimeField(null=True, db_index=True)  # null while it is off
    # A run waits for its dataset, and then for its round.
    dataset = models.ForeignKey(Dataset, models.SET_NULL, null=True, related_name="+")
    round = models.ForeignKey(Round, models.SET_NULL, null=True, related_name="+")
    outcome = models.TextField(blank=True)  # what it last did, or why it did not
    outcome_at = models.DateTimeField(null=True)

    def __str__(self) -> str:
        return f"schedule of {self.project}"
