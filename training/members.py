"""Shares a project, and takes that back."""

from django.db import transaction

from machines import wake
from nodeagent.protocol.errors import Refusal
from training.models import Member, Project
from training.options import Sharing
from webapp.accounts.models import User


@transaction.atomic
def share(by: User, project: Project, sharing: Sharing) -> Member | None:
    """Members may take themselves off, and change nothing else."""
    name = sharing.user.strip()
    if (name, sharing.role) != (by.username, "none"):
        project.access(by).require(manages=True)
    Project.objects.lock(project.pk)
    named = User.objects.filter(username__iexact=name)
    if not (user := named.filter(username=name).first() or named.first()):
        raise Refusal(f"The hub has no user {name}. Staff can invite them.", field="user")
    if user == project.owner:
        raise Refusal(f"{user} owns this project.", field="user")
    wake.user(user.pk)  # their open pages look again at what they may see
    wake.owner(project.owner_id)
    if sharing.role == "none":
        project.members.filter(user=user).delete()
        return None
    given = sharing.model_dump(include={"role", "requests"}, exclude_none=True)
    return project.members.update_or_create(defaults=given, user=user)[0]
