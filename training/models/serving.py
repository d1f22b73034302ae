"""How a project answers an app: where its live adapter is loaded, who may ask, and how much was asked."""

from django.db import models
from django.utils import timezone
from pydantic import BaseModel

from machines.models import Job
from machines.models.typed import TypedJSON
from training.models.askings import digest
from training.models.endpoints import Endpoint
from training.models.projects import Project
from training.scoring.confidence import Watch
from webapp.accounts.models import OwnedQuerySet, Token

MINUTE, HOUR = 60, 3600


class Threshold(BaseModel):
    """How sure the live adapter must be to answer under the route `sure`."""

    basis: str = ""  # a hash of all that it was worked out from
    value: float | None = None
    problem: str = ""  # why there is none
    rows: int = 0
    answered: float = 0  # the shares of those that it would answer, and answer wrongly
    wrong: float = 0
    constant: dict[str, str] = {}  # a hash of each part of a request that never varied in the exam


class Serving(models.Model):
    class Route(models.TextChoices):
        STUDENT = "student", "The adapter answers"
        TEACHER = "teacher", "The teacher answers"
        SHADOW = "shadow", "The teacher answers, and the adapter is compared"
        SURE = "sure", "The adapter answers when it is sure"

    class Fallback(models.TextChoices):
        ERROR = "error", "Answer with an error"
        UNSURE = "unsure", "Give the adapter's answer, marked as unsure"

    project = models.OneToOneField(Project, models.CASCADE, related_name="serving")
    on = models.BooleanField(default=False)
    machines = models.JSONField(default=list)  # NAME, or OWNER/NAME for another's; each has one replica
    replicas = models.IntegerField(default=1)  # on any of the owner's machines, where none is named
    gives_way = models.BooleanField(default=False)  # to work that does not fit in memory beside it
    look_at = models.DateTimeField(null=True, db_index=True)  # when its replicas are next seen to

    teacher = models.ForeignKey(Endpoint, models.SET_NULL, null=True, related_name="+")
    route = models.CharField(max_length=16, choices=Route, default=Route.STUDENT)
    fallback = models.CharField(max_length=16, choices=Fallback, default=Fallback.ERROR)
    daily_cap = models.FloatField(null=True)
    spent = models.FloatField(default=0)
    spent_on = models.DateField(null=True)

    max_error = models.FloatField(default=0.02)
    check_share = models.FloatField(default=0.05)
    threshold = TypedJSON(Threshold)
    watch = TypedJSON(Watch)  # over that threshold
    drifted_at = models.DateTimeField(null=True)  # when the watch last put it back to `shadow`
    drift = models.TextField(blank=True)  # why, until a route is chosen again

    keep_days = models.IntegerField(default=0)
    masks = models.BooleanField(default=False)
    kept_bytes = models.BigIntegerField(default=0)

    def __str__(self) -> str:
        return f"serving of {self.project}"

    @property
    def places(self) -> list[str]:
        """For each replica that it should have, the name of its machine, if that is chosen."""
        unasked = (
            self.teacher_id and self.route == self.Route.TEACHER and self.fallback == self.Fallback.ERROR
        )
        return (self.machines or [""] * self.replicas) if self.on and not unasked else []

    @property
    def spent_today(self) -> float:
        return self.spent if self.spent_on == timezone.localdate() else 0

    @property
    def is_capped(self) -> bool:
        return self.daily_cap is not None and self.spent_today >= self.daily_cap

    @property
    def usable_threshold(self) -> float | None:
        return self.threshold.value if self.threshold.basis == self.basis else None

    @property
    def basis(self) -> str:
        """Of the threshold that it should have now."""
        own = self.project
        return digest(own.live_id, own.exam_id, own.shape.model_dump(), own.needs_trust, self.max_error)[:16]


class Replica(models.Model):
    """One loaded copy of what is live. It outlasts its jobs, and projects of one student share a job."""

    project = models.ForeignKey(Project, models.CASCADE, related_name="replicas")
    machine = models.CharField(max_length=300, blank=True)
    job = models.ForeignKey(Job, models.SET_NULL, null=True, related_name="replicas")
    failures = models.IntegerField(default=0)  # in a row
    problem = models.TextField(blank=True)  # how its last job ended
    rests_until = models.DateTimeField(null=True)

    class Meta:
        ordering = ["pk"]

    def __str__(self) -> str:
        return f"replica of {self.project}"


class AppTokenQuerySet(OwnedQuerySet["AppToken"]):
    owner_field = "project__owner"


class AppToken(Token):
    """It can chat with one project and send feedback, and nothing else."""

    project = models.ForeignKey(Project, models.CASCADE, related_name="tokens")
    per_minute = models.IntegerField()

    objects = AppTokenQuerySet.as_manager()

    class Meta:
        ordering = ["pk"]


class Traffic(models.Model):
    """A project's requests in one minute, or in one hour. It holds no text."""

    project = models.ForeignKey(Project, models.CASCADE, related_name="traffic", db_index=False)
    span = models.IntegerField()  # in seconds
    start = models.DateTimeField()
    counts = models.JSONField(default=dict)  # `training.chat.traffic` names them

    class Meta:
        constraints = [models.UniqueConstraint(fields=["project", "span", "start"], name="one_row_of_a_time")]

    def __str__(self) -> str:
        return f"traffic of {self.project}"
