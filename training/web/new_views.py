"""The pages that start a round or a trial."""

from collections.abc import Callable
from typing import Any

from django.conf import settings
from django.contrib import messages
from django.contrib.auth.decorators import login_required
from django.http import HttpResponse
from django.shortcuts import redirect, render

from machines.launchers.platforms import MachineType
from training import projects, trials
from training.chat import names
from training.models import Dataset, Endpoint, Project, Round
from training.models.members import projects_of
from training.options import NewRound, NewTrial
from training.rounds import creating, recipes, teaching
from training.web import suggestions
from training.web.forms import MaterialForm, RoundForm, TrialForm, is_id, told
from webapp.accounts.auth import SignedIn
from webapp.forms import errors_at_fields


@login_required
def new_round(request: SignedIn) -> HttpResponse:
    return form_page(
        request, RoundForm, "round", lambda form: creating.create(request.user, form.request(NewRound))
    )


@login_required
def new_trial(request: SignedIn) -> HttpResponse:
    return form_page(
        request, TrialForm, "trial", lambda form: trials.create(request.user, form.request(NewTrial))
    )


def form_page(
    request: SignedIn, form_class: type[MaterialForm], what: str, create: Callable[[MaterialForm], Any]
) -> HttpResponse:
    project = projects.lookup(request.user, request.POST.get("project") or request.GET.get("project", ""))
    if project:
        project.access(request.user).require(edits=True)
    form = form_class(request.user, project, request.POST or None, initial=defaults(request, project))
    if form.is_valid():
        if not form.cleaned_data["system"] and project != projects.lookup(
            request.user, request.GET.get("project", "")
        ):
            del form.cleaned_data["system"]  # the project's own was never shown, so it was not cleared
        with errors_at_fields(form):
            started = create(form)
            messages.success(request, f"{str(started).capitalize()} is started.")
            return redirect(started)
    suggested = suggestions.for_owner(project.owner_id if project else request.user.pk)
    context = {"form": form, "what": what, "project": project, "suggestions": suggested}
    context["endpoints"] = Endpoint.objects.owned_by(project.owner if project else request.user)
    shared = Project.objects.filter(pk__in=projects_of(request.user, role="editor")).select_related("owner")
    own = [*(each.name for each in Project.objects.owned_by(request.user)), *map(str, shared)]
    return render(request, "rounds/new.html", context | {"projects": own})


def defaults(request: SignedIn, project: Project | None) -> dict[str, Any]:
    initial: dict[str, Any] = {"student": settings.DEFAULT_STUDENT}
    ready = Dataset.objects.owned_by(request.user).filter(state=Dataset.State.READY)
    initial["datasets"] = list(ready.values_list("pk", flat=True)[:1])
    if project:
        initial |= {
            "project": names.project_name(project, request.user),
            "student": project.student or initial["student"],
            "system": project.system,
        }
        if latest := project.rounds.first():
            initial["datasets"] = [each.newest(project).pk for each in latest.datasets.all()]
    if student := request.GET.get("student"):
        initial["student"] = student
    if dataset := request.GET.get("dataset"):
        initial["datasets"] = [dataset]
        if labelled := is_id(dataset) and ready.exclude(job=None).filter(pk=dataset).first():
            initial["teacher"] = str(teaching.labellers([labelled])[0])
    if is_id(pk := request.GET.get("from", "")):
        parent = Round.objects.find(request.user, int(pk))
        initial |= material_of(parent) | {"parent": parent.pk, "thinking": parent.options.thinking}
    if is_id(pk := request.GET.get("again", "")):
        round = Round.objects.find(request.user, int(pk))
        initial |= material_of(round) | choices_of(round)
    return initial


def material_of(round: Round) -> dict[str, Any]:
    datasets = list(round.datasets.values_list("pk", flat=True))
    return {"student": round.student, "system": round.system, "datasets": datasets}


def choices_of(round: Round) -> dict[str, Any]:
    """What was left to a default is left so again, and follows a change of method."""
    if round.search.rates:  # the same search again, not one around its winner
        round.options.lr = round.search.rates[0]
    chosen = round.options.model_dump(exclude_defaults=True) | {"rates": round.options.search}
    sizes, continues = (round.parameters, None), round.continues is not None  # a folder's was not yet known
    defaults = [recipes.default_rate(round.options, size, continues) for size in sizes]
    chosen["lr"] = None if round.options.lr in defaults else round.options.lr
    chosen["launch"] = round.options.launch and MachineType.parse(round.options.launch).card
    chosen |= told(round.teacher) | {"margin": round.standing.margin} if round.teacher else {}
    return chosen | {"parent": round.parent_id, "exam": round.exam_source_id, "exam_rows": round.exam_rows}
