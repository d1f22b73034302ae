"""Who may see and change a project's things."""

from typing import Any, Self, TypeVar

from django.db import models
from django.db.models import Q
from django.http import HttpRequest

from nodeagent.protocol.errors import Refusal
from webapp.accounts.models import OwnedQuerySet, User

M = TypeVar("M", bound=models.Model)
ONLY_VIEWING = "You can only view this. The project's owner can make you an editor."
ONLY_OWNERS = "Only its owner can do this."


class Member(models.Model):
    """A user with a role in another owner's project."""

    class Role(models.TextChoices):
        VIEWER = "viewer"
        EDITOR = "editor"

    project = models.ForeignKey("training.Project", models.CASCADE, related_name="members")
    user = models.ForeignKey(User, models.CASCADE, related_name="memberships")
    role = models.CharField(max_length=16, choices=Role)
    requests = models.BooleanField(default=False)  # they see the kept requests too, and datasets of those

    class Meta:
        ordering = ["user__username"]
        constraints = [models.UniqueConstraint(fields=["project", "user"], name="one_role_of_a_user")]

    def __str__(self) -> str:
        return f"{self.user}, {self.role}"


def projects_of(user: User, **how: Any) -> models.QuerySet[Any]:
    return Member.objects.filter(user=user, **how).values("project")


def asker(request: HttpRequest) -> User:
    return getattr(request, "auth", None) or request.user  # type: ignore[return-value]


def changes(request: HttpRequest) -> bool:
    return request.method not in ("GET", "HEAD")


class SharedQuerySet(OwnedQuerySet[M]):
    """For what belongs to a project, and so is its members' too."""

    owner_field = "project__owner"
    project_field = "project"

    def shared_with(self, user: User, **how: Any) -> Q:
        return Q(**{f"{self.project_field}__in": projects_of(user, **how)})

    def visible_to(self, user: User, **how: Any) -> Self:
        """`how` is what a membership must be like."""
        if user.is_staff:
            return self.all()
        return self.filter(Q(**{self.owner_field: user}) | self.shared_with(user, **how))

    def editable_by(self, user: User) -> Self:
        return self.visible_to(user, role=Member.Role.EDITOR)

    def managed(self, user: User, pk: int) -> M:
        """For what shows more of an owner's than they have shared."""
        row = self.find(user, pk)
        if not (user.is_staff or self.owned_by(user).filter(pk=pk).exists()):
            raise Refusal(ONLY_OWNERS, 403)
        return row

    def reach(self, request: HttpRequest, pk: int, owners: bool = False) -> M:
        """For a view. Any request but a GET takes an editor, or with `owners` the owner or staff."""
        user = asker(request)
        if changes(request) and owners:
            return self.managed(user, pk)
        row = self.find(user, pk)
        if changes(request) and not self.editable_by(user).filter(pk=pk).exists():
            raise Refusal(ONLY_VIEWING, 403)
        return row
