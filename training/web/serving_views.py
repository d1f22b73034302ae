"""A project's Serving tab."""

from typing import Any

from django.contrib import messages
from django.contrib.auth.decorators import login_required
from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.utils import timezone
from django.views.decorators.http import require_POST

from training import projects, schedules
from training.chat import app_tokens, names, replicas, serving, thresholds, traffic
from training.exams import shaping
from training.models import AppToken, Project
from training.options import Holding, NewAppToken, NewSchedule, NewServing
from training.web.serving_forms import PERCENTS, ReplicasForm, RouteForm, ScheduleForm, TokenForm
from webapp.accounts import address
from webapp.accounts.auth import SignedIn
from webapp.forms import cleaned, errors_at_fields, show_secret, validated

TEMPLATE = "serving/serving.html"
PERIODS = {"hour": (60, 60), "day": (1800, 48), "month": (86_400, 30)}  # seconds for a point, and how many
SNIPPET = """from openai import OpenAI

client = OpenAI(base_url="{url}/v1", api_key="{token}")
messages = [{{"role": "user", "content": "Hello"}}]
answer = client.chat.completions.create(model="{model}", messages=messages)"""


def context_of(request: SignedIn, project: Project, token: str = "", **own: Any) -> dict[str, Any]:
    period = asked if (asked := request.GET.get("period", "")) in PERIODS else "hour"
    series = traffic.series(project.pk, *PERIODS[period], timezone.now())
    model = names.project_name(project, request.user)
    return {
        "project": project,
        "may": project.access(request.user),
        "serving": (now := serving.of(project)),
        "standing": thresholds.standing(now),
        "route_form": RouteForm(None, project),
        "schedule_form": ScheduleForm(None, project),
        "form": ReplicasForm(None, project),
        "replicas": [replicas.standing(each) for each in project.replicas.select_related("job")],
        "tokens": project.tokens.all(),
        "minted": token,
        "snippet": SNIPPET.format(url=address.of(request), token=token or "AN APP'S TOKEN", model=model),
        "period": period,
        "periods": list(PERIODS),
        "totals": traffic.summary(traffic.total(series)),
        "points": [{"at": at} | traffic.summary(counts) for at, counts in series],
    } | own


@login_required
def serving_page(request: SignedIn, pk: int) -> HttpResponse:
    project = Project.objects.reach(request, pk, owners=True)
    form = ReplicasForm(request.POST or None, project)
    if form.is_valid():
        with errors_at_fields(form):
            given = {name: value for name, value in form.cleaned_data.items() if value is not None}
            serving.change(project, NewServing(**given | ({"replicas": 1} if given["machines"] else {})))
            messages.success(request, f"{project.name} is served.")
            return redirect("serving", pk)
    return render(request, TEMPLATE, context_of(request, project, form=form))


@login_required
def change_route(request: SignedIn, pk: int) -> HttpResponse:
    project = Project.objects.reach(request, pk, owners=True)
    form = RouteForm(request.POST or None, project)
    if form.is_valid():
        with errors_at_fields(form):
            given = form.cleaned_data | {name: form.cleaned_data[name] / 100 for name in PERCENTS}
            messages.success(
                request, f"Saved. {thresholds.standing(serving.change(project, NewServing(**given)))}"
            )
            return redirect("serving", pk)
    return render(request, TEMPLATE, context_of(request, project, route_form=form))


@login_required
def change_schedule(request: SignedIn, pk: int) -> HttpResponse:
    project = Project.objects.reach(request, pk, owners=True)
    form = ScheduleForm(request.POST or None, project)
    if form.is_valid():
        with errors_at_fields(form):
            buttons = {name: name in request.POST for name in ("now", "off")}
            unshown = form.now.options if form.now else {}  # a command may have set more than the form has
            schedules.change(project, NewSchedule(**unshown | form.cleaned_data | buttons))
            messages.success(request, f"The schedule is {'off' if buttons['off'] else 'saved'}.")
            return redirect("serving", pk)
    return render(request, TEMPLATE, context_of(request, project, schedule_form=form))


@require_POST
@login_required
def new_project(request: SignedIn) -> HttpResponse:
    """One that begins with an app's requests, and no data."""
    project = projects.find_or_new(request.user, request.POST.get("project", "").strip())
    project.access(request.user).require(manages=True)
    messages.success(request, f"{project.name} is served. Choose its teacher, and make a token for your app.")
    return redirect("serving", serving.change(project, NewServing()).project_id)


@require_POST
@login_required
def stop(request: SignedIn, pk: int) -> HttpResponse:
    serving.change(project := Project.objects.reach(request, pk, owners=True), NewServing(on=False))
    messages.success(request, f"{project.name} is no longer served.")
    return redirect("serving", pk)


@require_POST
@login_required
def hold(request: SignedIn, pk: int) -> HttpResponse:
    project, given = Project.objects.reach(request, pk, owners=True), request.POST
    texts = {name: given.get(name, "") for name in ("choices", "json_schema")}
    shape = shaping.hold(project, validated(Holding, off="off" in given, **texts))
    messages.success(request, f"Sittings and answers are held to {shape}." if shape else "Answers are free.")
    return redirect("serving", pk)


@require_POST
@login_required
def mint_token(request: SignedIn, pk: int) -> HttpResponse:
    project = Project.objects.reach(request, pk, owners=True)
    secret = app_tokens.mint(project, validated(NewAppToken, **cleaned(TokenForm(request.POST))))[1]
    return show_secret(request, TEMPLATE, context_of(request, project, secret))


@require_POST
@login_required
def revoke_token(request: SignedIn, pk: int) -> HttpResponse:
    (token := AppToken.objects.find(request.user, pk)).delete()
    messages.success(request, f"The token {token} is revoked.")
    return redirect("serving", token.project_id)
