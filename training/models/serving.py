"""How a project answers an app: where its live adapter is loaded, who may ask, and how much was asked."""

from django.db import models

from machines.models import Job
from training.models.projects import Project
from webapp.accounts.models import OwnedQuerySet, Token

MINUTE, HOUR = 60, 3600


class Serving(models.Model):
    project = models.OneToOneField(Project, models.CASCADE, related_name="serving")
    on = models.BooleanField(default=False)
    machines = models.JSONField(default=list)  # NAME, or OWNER/NAME for another's; each has one replica
    replicas = models.IntegerField(default=1)  # on any of the owner's machines, where none is named
    gives_way = models.BooleanField(default=False)  # to work that does not fit in memory beside it
    look_at = models.DateTimeField(null=True, db_index=True)  # when its replicas are next seen to

    def __str__(self) -> str:
        return f"serving of {self.project}"

    @property
    def places(self) -> list[str]:
        """For each replica that it should have, the name of its machine, if that is chosen."""
        return (self.machines or [""] * self.replicas) if self.on else []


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
