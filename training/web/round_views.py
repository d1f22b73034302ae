"""A round's page, its buttons, and the page on which staff promote it."""

from typing import Any

from django import forms
from django.contrib import messages
from django.contrib.auth.decorators import login_required
from django.http import Http404, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_POST

from nodeagent.protocol.errors import Refusal
from training import promotions
from training.exams import evidence
from training.models import Round, Sitting
from training.rounds import control
from webapp.accounts.auth import SignedIn
from webapp.accounts.models import User

CHANGES_SHOWN = 25


class ActionForm(forms.Form):
    hours = forms.FloatField(required=False, min_value=0.001, max_value=24 * 365)
    reason = forms.CharField(required=False, max_length=10_000)
    live = forms.IntegerField(required=False)
    override = forms.BooleanField(required=False)


def given(request: SignedIn) -> dict[str, Any]:
    form = ActionForm(request.POST)
    if not form.is_valid():
        raise Refusal(" ".join(f"{name.capitalize()}: {errors[0]}" for name, errors in form.errors.items()))
    return form.cleaned_data


def live_context(round: Round, user: User) -> dict[str, Any]:
    preview = round.job.events.filter(kind="preview").order_by("-number").first()
    context = {
        "round": round,
        "user": user,
        "status": round.status,
        "step": round.job.latest.get("step", {}),
        "preview": preview.data if preview else None,
        "is_live": promotions.live_id(round.project) == round.pk,
    }
    if round.verdict and round.sitting and round.baseline:
        context["verdict"] = evidence.compare(round.sitting, round.baseline)
        if round.sitting.exam.scorer == "chrf":  # a score for wording means little without the words
            context["samples"] = evidence.lines(round.sitting, round.baseline)[:3]
    return context


@login_required
def round_page(request: SignedIn, pk: int) -> HttpResponse:
    round = Round.objects.with_status().find(request.user, pk)
    return render(request, "rounds/round.html", live_context(round, request.user))


@require_POST
@login_required
def act(request: SignedIn, pk: int, action: str) -> HttpResponse:
    round, values = Round.objects.with_status().find(request.user, pk), given(request)
    actions = {
        "stop": lambda: control.stop(round),
        "cancel": lambda: control.cancel(round),
        "resume": lambda: control.resume(round, values["hours"]),
        "widen": lambda: control.widen(round, allow_cpu=True, anywhere=True),
        "examine": lambda: control.examine(round),
        "remove": lambda: control.remove(round),
        "request": lambda: promotions.request(round, values["reason"]),
        "withdraw": lambda: promotions.withdraw(round),
        "sit": lambda: evidence.verdict_now(round, queue=True),
    }
    if action not in actions:
        raise Http404
    actions[action]()
    if action in ("request", "sit"):
        return redirect("promotion", pk)
    return redirect(round.project if action == "remove" else round)


@login_required
def promotion_page(request: SignedIn, pk: int) -> HttpResponse:
    """The owner sees the same evidence as staff, and can only ask."""
    round = Round.objects.with_status().find(request.user, pk)
    if request.method == "POST":
        values = given(request)
        promotions.promote(request.user, round, values["reason"], values["override"], values["live"] or 0)
        messages.success(request, f"Round {pk} is live.")
        return redirect(round.project)
    verdict = evidence.verdict_now(round)
    context = {
        "round": round,
        "verdict": verdict,
        "live": promotions.live_id(round.project),
        "exam": round.project.exam,
    }
    if verdict.sitting and verdict.rival_sitting:
        mine, theirs = (Sitting.objects.get(pk=each) for each in (verdict.sitting, verdict.rival_sitting))
        lines = evidence.lines(mine, theirs)
        changes = {
            change: [line for line in lines if line.change == change] for change in ("broken", "fixed")
        }
        context["changes"] = [(change, len(own), own[:CHANGES_SHOWN]) for change, own in changes.items()]
        context["sittings"] = [theirs, mine]
    return render(request, "rounds/promotion.html", context)
