"""A project's Serving tab."""

from typing import Any

from django import forms
from django.contrib import messages
from django.contrib.auth.decorators import login_required
from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.utils import timezone
from django.views.decorators.http import require_POST

from machines.models import Machine
from training.chat import app_tokens, names, replicas, serving, traffic
from training.exams import shaping
from training.models import AppToken, Project
from training.options import Holding, NewAppToken, NewServing
from webapp.accounts import address
from webapp.accounts.auth import SignedIn
from webapp.forms import cleaned, errors_at_fields, show_secret, validated

TEMPLATE = "serving/serving.html"
PERIODS = {"hour": (60, 60), "day": (1800, 48), "month": (86_400, 30)}  # seconds for a point, and how many
SNIPPET = """from openai import OpenAI

client = OpenAI(base_url="{url}/v1", api_key="{token}")
messages = [{{"role": "user", "content": "Hello"}}]
answer = client.chat.completions.create(model="{model}", messages=messages)"""


class ReplicasForm(forms.Form):
    machines = forms.MultipleChoiceField(
        required=False, widget=forms.CheckboxSelectMultiple, help_text="Each gets one replica."
    )
    replicas = forms.IntegerField(required=False, help_text="On any of your machines, if none is ticked.")
    gives_way = forms.BooleanField(required=False, label="Give way to a round that does not fit beside it")
    accept_shared = forms.BooleanField(
        required=False,
        label="The owner of a shared machine that I tick may read my app's requests and answers",
    )

    def __init__(self, data: Any, project: Project) -> None:
        now = serving.of(project)
        super().__init__(data, initial=vars(now), label_suffix="")
        known = list(dict.fromkeys([*Machine.objects.by_name(project.owner), *now.machines]))
        self.fields["machines"].choices = [(name, name) for name in known]  # type: ignore[attr-defined]
        if not any("/" in name for name in known):
            del self.fields["accept_shared"]


class TokenForm(forms.Form):
    name = forms.CharField()
    per_minute = forms.IntegerField(label="Requests a minute")


def context_of(request: SignedIn, project: Project, token: str = "", **own: Any) -> dict[str, Any]:
    period = asked if (asked := request.GET.get("period", "")) in PERIODS else "hour"
    series = traffic.series(project.pk, *PERIODS[period], timezone.now())
    model = names.project_name(project, request.user)
    return {
        "project": project,
        "serving": serving.of(project),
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
    project = Project.objects.find(request.user, pk)
    form = ReplicasForm(request.POST or None, project)
    if form.is_valid():
        with errors_at_fields(form):
            given = {name: value for name, value in form.cleaned_data.items() if value is not None}
            serving.change(project, NewServing(**given | ({"replicas": 1} if given["machines"] else {})))
            messages.success(request, f"{project.name} is served.")
            return redirect("serving", pk)
    return render(request, TEMPLATE, context_of(request, project, form=form))


@require_POST
@login_required
def stop(request: SignedIn, pk: int) -> HttpResponse:
    serving.change(project := Project.objects.find(request.user, pk), NewServing(on=False))
    messages.success(request, f"{project.name} is no longer kept loaded.")
    return redirect("serving", pk)


@require_POST
@login_required
def hold(request: SignedIn, pk: int) -> HttpResponse:
    project, given = Project.objects.find(request.user, pk), request.POST
    texts = {name: given.get(name, "") for name in ("choices", "json_schema")}
    shape = shaping.hold(project, validated(Holding, off="off" in given, **texts))
    messages.success(request, f"Sittings and answers are held to {shape}." if shape else "Answers are free.")
    return redirect("serving", pk)


@require_POST
@login_required
def mint_token(request: SignedIn, pk: int) -> HttpResponse:
    project = Project.objects.find(request.user, pk)
    secret = app_tokens.mint(project, validated(NewAppToken, **cleaned(TokenForm(request.POST))))[1]
    return show_secret(request, TEMPLATE, context_of(request, project, secret))


@require_POST
@login_required
def revoke_token(request: SignedIn, pk: int) -> HttpResponse:
    (token := AppToken.objects.find(request.user, pk)).delete()
    messages.success(request, f"The token {token} is revoked.")
    return redirect("serving", token.project_id)
