"""Finds projects by their names, and makes new ones."""

import re

from django.db.models import QuerySet
from django.http import Http404

from nodeagent.protocol.errors import Refusal
from training.models import Project
from webapp.accounts.models import User

NAME = re.compile(r"\w[\w.-]{0,59}")


def named(user: User, name: str) -> QuerySet[Project]:
    """`name` is OWNER/NAME, or NAME for one's own."""
    owner, _, own_name = name.rpartition("/")
    return Project.objects.visible_to(user).filter(owner__username=owner or user.username, name=own_name)


def lookup(user: User, name: str) -> Project | None:
    return named(user, name).first()


def find(user: User, name: str) -> Project:
    if project := lookup(user, name):
        return project
    raise Http404(f"There is no project {name}.")


def find_or_new(user: User, name: str) -> Project:
    """To work in. A new project is not saved yet, so that a refused round leaves nothing behind."""
    if project := lookup(user, name):
        project.access(user).require(edits=True)
        return project
    owner, _, own_name = name.rpartition("/")
    if owner not in ("", user.username):
        raise Http404(f"There is no project {name}.")
    require_name(own_name, "project")
    return Project(owner=user, name=own_name)


def require_name(name: str, what: str) -> None:
    if not NAME.fullmatch(name):
        raise Refusal(
            f"A {what}'s name has at most 60 letters, digits, dots, dashes and underscores.", field=what
        )


def saved(project: Project) -> Project:
    return Project.objects.get_or_create(owner=project.owner, name=project.name)[0]
