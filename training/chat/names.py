"""The names by which a request picks a model: PROJECT, PROJECT:ROUND, PROJECT:bare and PROJECT:ROUND-bare."""

import re
from dataclasses import dataclass

from django.db.models import QuerySet

from nodeagent.protocol.errors import Refusal
from training import projects
from training.chat import repeated
from training.exams.sittings import live_round
from training.models import Project, Round
from webapp.accounts.models import User

TAG = re.compile(r"(?P<round>[0-9]{1,18})(-bare)?|bare")
RELATED = (
    "owner",
    "serving__teacher",
    "live__round__adapter",
    "live__round__job",
)  # all that a question needs


class NoSuchModel(Refusal):
    status = 404


@dataclass(frozen=True)
class ChatModel:
    """A round's adapter, or else its bare student. Either has the round's system prompt, as in the exam."""

    round: Round
    bare: bool = False
    live: bool = False  # it was asked for by its project's name alone

    @property
    def served(self) -> bool:
        """Only its project's replicas answer for it."""
        return self.live and hasattr(self.round.project, "serving") and self.round.project.serving.on

    def name(self, user: User) -> str:
        return f"{project_name(self.round.project, user)}:{self.round.pk}{'-bare' * self.bare}"


def project_name(project: Project, user: User) -> str:
    return project.name if project.owner_id == user.pk else str(project)


def lookup(user: User, name: str) -> Project | None:
    key = "project", user.pk, user.username, user.is_staff, name
    return next(iter(repeated.fetch(key, lambda: projects.named(user, name).select_related(*RELATED))), None)


def project_of(user: User, name: str) -> Project:
    of_project = name.partition(":")[0]
    if not (name.isprintable() and (project := lookup(user, of_project))):
        raise NoSuchModel(f"There is no project {of_project}.")
    return project


def live(project: Project) -> ChatModel:
    if round := live_round(project):
        return ChatModel(round, live=True)
    name = project.name
    raise NoSuchModel(f"{name} has no live adapter. Name a round, as {name}:ROUND, or ask {name}:bare.")


def anew(model: ChatModel) -> ChatModel:
    return (
        live(Project.objects.select_related(*RELATED).get(pk=model.round.project_id)) if model.live else model
    )


def find(project: Project, name: str) -> ChatModel:
    of_project, colon, tag = name.partition(":")
    if not colon:
        return live(project)
    if not (parts := TAG.fullmatch(tag)):
        raise NoSuchModel("After a model's colon comes a round's number, `bare`, or both, as in 12-bare.")
    rounds, number = project.rounds.all(), parts["round"]
    if not (round := rounds.filter(pk=number).first() if number else live_round(project) or rounds.first()):
        raise NoSuchModel(f"{of_project} has no round {number or 'yet, and so no student'}.")
    if not (round.adapter_id or tag.endswith("bare")):
        raise NoSuchModel(f"Round {round.pk} has no adapter: it is {round.status.state}.")
    return ChatModel(round, tag.endswith("bare"))


def with_adapters(rounds: QuerySet[Round]) -> QuerySet[Round]:
    return rounds.exclude(adapter=None).select_related("project__owner", "project__live")


def listing(user: User) -> dict[str, Round]:
    """For each project that has an adapter: what is live, the bare student, and each round."""
    found: dict[str, Round] = {}
    for round in with_adapters(Round.objects.visible_to(user)).order_by("project__name", "project", "-pk"):
        name, live = project_name(round.project, user), round.project.live
        found.setdefault(f"{name}:bare", round)
        if live and live.round_id == round.pk:
            found[name] = round
        found[ChatModel(round).name(user)] = round
    return dict(sorted(found.items(), key=lambda item: (item[1].project.name, ":" in item[0])))
