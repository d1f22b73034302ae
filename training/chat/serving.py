"""Changes how a project is served, and keeps all that follows from that up to date."""

from typing import Any

from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone

from machines import wake
from machines.chores import chore
from machines.models import Machine
from nodeagent.protocol.errors import Refusal, at_field
from nodeagent.protocol.scorers import RIGHT_OR_WRONG
from training import projects
from training.asking import endpoints, naming
from training.chat import replicas, thresholds, traffic
from training.models import Project, Serving
from training.options import NewServing
from training.requests import keeping
from training.scoring.confidence import Watch


def of(project: Project) -> Serving:
    """Not saved, where it has never been served."""
    return Serving.objects.filter(project=project.pk or 0).first() or Serving(project=project)


def change(project: Project, new: NewServing) -> Serving:
    given: dict[str, Any] = new.model_dump(exclude_unset=True, exclude={"accept_shared"}) | {"on": new.on}
    before = of(project).machines
    if "machines" in given:
        given["machines"] = checked_machines(project, new.machines, before, new.accept_shared)
    if new.machines and given.get("replicas", len(new.machines)) not in (1, len(given["machines"])):
        raise Refusal(
            "Each machine that is named has one replica. Name more machines, or none.", field="replicas"
        )
    if "replicas" in given and "machines" not in given:
        given["machines"] = []
    given |= routing(project, given)
    with transaction.atomic():
        project = projects.saved(project)
        Project.objects.lock(project.pk)
        serving = Serving.objects.update_or_create(project=project, defaults=given)[0]
        project.replicas.update(failures=0, rests_until=None)
        wake.owner(project.owner_id)
    replicas.keep(project.pk)
    thresholds.refresh(of(project))
    if "keep_days" in given:
        Serving.objects.filter(pk=serving.pk).update(look_at=timezone.now())
    return of(project)


def routing(project: Project, given: dict[str, Any]) -> dict[str, Any]:
    """What to store for the route, once that is found to make sense with what stays as it was."""
    now, found = of(project), dict[str, Any]()
    if name := given.get("teacher"):
        with at_field("teacher"):
            found["teacher"] = endpoints.find(project.owner, naming.of_endpoint(project.owner, name).endpoint)
    elif "teacher" in given:
        found["teacher"] = None
    teacher, route = found.get("teacher", now.teacher), given.get("route", now.route)
    if given["on"] and route != Serving.Route.STUDENT and not teacher:
        raise Refusal(f"The route {route} needs a teacher (--teacher).", field="teacher")
    if teacher and given.get("daily_cap", now.daily_cap) and not teacher.is_priced:
        raise Refusal(endpoints.NO_PRICES.format(teacher), field="daily_cap")
    if (
        given.get("route") == Serving.Route.SURE
        and project.exam
        and project.exam.scorer not in RIGHT_OR_WRONG
    ):
        raise Refusal(thresholds.NOT_RIGHT_OR_WRONG.format(project.exam.scorer), field="route")
    return found | ({"drift": "", "watch": Watch()} if route != now.route else {})


def due() -> QuerySet[Serving]:
    return Serving.objects.filter(look_at__lte=timezone.now())


@chore(due, owner="project__owner")
def look(serving: Serving) -> None:
    replicas.keep(serving.project_id)
    thresholds.refresh(of(serving.project))
    keeping.expire(serving, timezone.now())
    traffic.prune(serving.project_id, timezone.now())


def checked_machines(project: Project, names: list[str], before: list[str], accepted: bool) -> list[str]:
    usable = Machine.objects.by_name(project.owner)
    chosen = list(dict.fromkeys(name.removeprefix(f"{project.owner}/") for name in names))
    for name in (name for name in chosen if name not in before):
        if name not in usable:
            known = ", ".join(list(usable)[:20]) or "none yet"
            raise Refusal(f"No machine is named {name}. Those that have joined: {known}.", field="machines")
        if "/" in name and not accepted:
            raise Refusal(
                f"{usable[name].owner} owns {name}, and can read every request and answer that it serves. "
                "To use it all the same, accept that (--accept-shared).",
                field="accept_shared",
            )
    return chosen
