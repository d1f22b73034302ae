"""Changes how a project is served."""

from typing import Any

from django.db import transaction

from machines import wake
from machines.models import Machine
from nodeagent.protocol.errors import Refusal
from training import projects
from training.chat import replicas
from training.models import Project, Serving
from training.options import NewServing


def of(project: Project) -> Serving:
    """Not saved, where it has never been served."""
    return Serving.objects.filter(project=project.pk).first() or Serving(project=project)


def change(project: Project, new: NewServing) -> Serving:
    given: dict[str, Any] = new.model_dump(exclude_unset=True, exclude={"accept_shared"}) | {"on": new.on}
    before = of(project).machines if project.pk else []
    if "machines" in given:
        given["machines"] = checked_machines(project, new.machines, before, new.accept_shared)
    if new.machines and given.get("replicas", len(new.machines)) not in (1, len(given["machines"])):
        raise Refusal(
            "Each machine that is named has one replica. Name more machines, or none.", field="replicas"
        )
    if "replicas" in given and "machines" not in given:
        given["machines"] = []
    with transaction.atomic():
        project = projects.saved(project)
        serving = Serving.objects.update_or_create(project=project, defaults=given)[0]
        project.replicas.update(failures=0, rests_until=None)
        wake.owner(project.owner_id)
    replicas.keep(project.pk)
    return serving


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
