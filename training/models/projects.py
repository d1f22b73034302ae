from dataclasses import dataclass
from typing import Any, NoReturn

from django.core.validators import MaxValueValidator, MinValueValidator
from django.db import models
from django.urls import reverse

from machines.models import StoredFile
from machines.models.typed import TypedJSON
from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.shapes import Shape
from training.models.exams import Exam, Sitting
from training.models.members import ONLY_OWNERS, ONLY_VIEWING, Member, SharedQuerySet
from training.scoring.gate import Thresholds
from webapp.accounts.models import User


@dataclass(frozen=True)
class Access:
    """What one user may do in one project."""

    edits: bool = False
    requests: bool = False  # they see the kept ones
    manages: bool = False  # its members, its serving and its apps' tokens

    def __str__(self) -> str:
        return "manager" if self.manages else "editor" if self.edits else "viewer"

    def require(self, edits: bool = False, requests: bool = False, manages: bool = False) -> None:
        if requests and not self.requests:
            raise Refusal("The project's owner has not shared its requests with you.", 403)
        if manages and not self.manages:
            raise Refusal(ONLY_OWNERS, 403)
        if edits and not self.edits:
            raise Refusal(ONLY_VIEWING, 403)


class ProjectQuerySet(SharedQuerySet["Project"]):
    owner_field, project_field = "owner", "pk"

    def lock(self, *ids: int) -> None:
        """In one order, so that two who each need both cannot wait for each other."""
        list(self.select_for_update(no_key=True).filter(pk__in=ids).order_by("pk"))


class Project(models.Model):
    owner = models.ForeignKey(User, models.CASCADE, related_name="projects")
    name = models.CharField(max_length=60)
    created_at = models.DateTimeField(auto_now_add=True)

    # What the next round takes, unless it is told otherwise.
    student = models.CharField(max_length=300, blank=True)
    revision = models.CharField(max_length=64, blank=True)
    system = models.TextField(blank=True)
    mapping = models.JSONField(default=dict)

    exam = models.ForeignKey(Exam, models.SET_NULL, null=True, related_name="+")
    preference_exam = models.ForeignKey(Exam, models.SET_NULL, null=True, related_name="+")  # of pairs
    guards = models.ManyToManyField(Exam, related_name="guarded")  # one of each name
    ledger = models.ForeignKey(StoredFile, models.RESTRICT, null=True, related_name="+")  # each group's side
    held = models.ForeignKey(StoredFile, models.RESTRICT, null=True, related_name="+")  # rows drawn for exams
    heeded = models.JSONField(default=list)  # the datasets whose answers have corrected its exams
    waiting_groups = models.IntegerField(default=0)  # held out since the exam was drawn
    shape = TypedJSON(Shape)  # that its sittings and answers are held to
    shape_grows = models.BooleanField(default=False)  # by the classes of each new round's data

    live = models.ForeignKey("Promotion", models.SET_NULL, null=True, related_name="+")

    # The gate's thresholds, which only the admin offers.
    min_groups = models.PositiveIntegerField("fewest exam groups", default=Thresholds.min_groups)
    alpha = models.FloatField(
        "significance level",
        default=Thresholds.alpha,
        validators=[MinValueValidator(0.001), MaxValueValidator(0.4)],
    )
    min_class_rows = models.PositiveIntegerField(
        "fewest rows to judge a class", default=Thresholds.min_class_rows
    )

    trusted_only = models.BooleanField("sit exams only on trusted machines", default=False)
    # The staff member in whose name its scheduled rounds promote themselves.
    promoter = models.ForeignKey(User, models.SET_NULL, null=True, related_name="+")
    tries = models.JSONField(default=dict)  # at that, by the id of the round that was live, or 0

    live_sitting: Sitting | None = None  # for whoever has looked it up to fill in

    objects = ProjectQuerySet.as_manager()

    class Meta:
        ordering = ["name"]
        constraints = [models.UniqueConstraint(fields=["owner", "name"], name="one_project_of_a_name")]

    def __str__(self) -> str:
        return f"{self.owner}/{self.name}"

    def get_absolute_url(self) -> str:
        return reverse("project", args=[self.pk])

    def access(self, user: User) -> Access:
        if user.is_staff or user.pk == self.owner_id:
            return Access(True, True, True)
        member = self.members.filter(user=user).first()
        return Access(member.role == Member.Role.EDITOR, member.requests) if member else Access()

    @property
    def present_exams(self) -> list[Exam]:
        return [*filter(None, [self.exam, self.preference_exam]), *self.guards.order_by("guard")]

    @property
    def needs_trust(self) -> bool:
        return self.trusted_only or bool(self.promoter_id)

    @property
    def thresholds(self) -> Thresholds:
        return Thresholds(self.min_groups, self.alpha, self.min_class_rows)


class AppendOnly(models.QuerySet["Promotion"]):
    def update(self, **fields: Any) -> NoReturn:
        raise TypeError("A promotion cannot be edited.")

    def delete(self) -> NoReturn:
        raise TypeError("A promotion cannot be deleted.")


class Promotion(models.Model):
    """Moves a project's live adapter to `round`. A rollback is one too, and may move it to none."""

    project = models.ForeignKey(Project, models.PROTECT, related_name="promotions")
    round = models.ForeignKey("training.Round", models.PROTECT, null=True, related_name="promotions")
    rollback = models.BooleanField(default=False)
    below = models.ForeignKey("self", models.PROTECT, null=True, related_name="+")  # where a rollback goes
    by = models.ForeignKey(User, models.PROTECT, related_name="+")
    at = models.DateTimeField(auto_now_add=True)
    reason = models.TextField(blank=True)
    overridden = models.BooleanField(default=False)
    evidence = models.JSONField(null=True)

    objects = AppendOnly.as_manager()

    class Meta:
        ordering = ["-pk"]

    def __str__(self) -> str:
        return f"{'Rollback to' if self.rollback else 'Promotion of'} {self.round or 'no adapter'}"

    def save(self, *args: Any, **kwargs: Any) -> None:
        if not self._state.adding:
            raise TypeError("A promotion cannot be edited.")
        super().save(*args, **kwargs)

    def delete(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("A promotion cannot be deleted.")
