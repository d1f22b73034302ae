"""A round's page, its buttons, and the page on which staff promote it."""

from collections.abc import Callable
from typing import Any, get_args

from django import forms
from django.contrib import messages
from django.contrib.auth.decorators import login_required
from django.core.paginator import Paginator
from django.http import Http404, HttpResponse, HttpResponseBase
from django.shortcuts import redirect, render
from django.views.decorators.http import require_POST

from machines.files import downloads
from machines.models import Event
from nodeagent.protocol.exporting import Quant
from training import promotions
from training.exams import evidence
from training.exports import artifacts, card, making, publishing, removal
from training.models import Export, Round, Sitting
from training.options import Naming
from training.rounds import comparing, configs, control
from training.web.forms import number_in
from webapp.accounts.auth import SignedIn
from webapp.accounts.models import User
from webapp.forms import cleaned, validated

CHANGES_SHOWN, SAMPLES_SHOWN = 25, 3


class ActionForm(forms.Form):
    hours = forms.FloatField(required=False, min_value=0.001, max_value=24 * 365)
    reason = forms.CharField(required=False, max_length=10_000)
    live = forms.IntegerField(required=False)
    max_cost = forms.FloatField(label="Cost cap", required=False, min_value=0.0001, max_value=1e9)
    quant = again = forms.ChoiceField(required=False, choices=[(q, q) for q in ("adapter", *get_args(Quant))])
    fingerprint = forms.CharField(required=False)
    override = forms.BooleanField(required=False)


def given(request: SignedIn) -> dict[str, Any]:
    return cleaned(ActionForm(request.POST))


def naming(request: SignedIn) -> Naming:
    return validated(Naming, **{name: request.POST.get(name, "") for name in Naming.model_fields})


def live_context(round: Round, user: User) -> dict[str, Any]:
    previews = Event.objects.filter(job__in=[round.job, *(run.job for run in round.runs)], kind="preview")
    preview = previews.order_by("-attempt_number").first()
    exports = list(artifacts.of(round)) if round.adapter else []
    context = {
        "round": round,
        "user": user,
        "may": round.project.access(user),
        "status": round.status,
        "step": round.job.latest.step,
        "preview": preview.data if preview else None,
        "exports": exports,
        "publications": round.publications.all() if round.adapter else [],
        "merged": next((each for each in exports if "modelfile" in each.files), None),
        "is_live": promotions.live_id(round.project) == round.pk,
    }
    if round.options.objective == "reward":
        sampled = Event.objects.filter(job__in=round.lineage, kind="samples").order_by("-job", "-number")
        context["sampled"] = list(sampled.values_list("data", flat=True)[:SAMPLES_SHOWN])
        context["advice"] = (step := round.job.latest.step) and step.advice
    if round.verdict and round.sitting and round.baseline:
        context["verdict"] = evidence.verdict_then(round)
        if round.sitting.exam.scorer in (
            "chrf",
            "judge",
            "preference",
        ):  # these mean little without the words
            context["samples"] = evidence.lines(round.sitting, round.baseline)[:3]
    return context


@login_required
def round_page(request: SignedIn, pk: int) -> HttpResponse:
    round = Round.objects.with_status().reach(request, pk)
    return render(request, "rounds/round.html", live_context(round, request.user))


@require_POST
@login_required
def act(request: SignedIn, pk: int, action: str) -> HttpResponse:
    round, values = Round.objects.with_status().reach(request, pk), given(request)
    quant = values["again"] or values["quant"] or making.DEFAULT_QUANT
    actions: dict[str, tuple[Callable[[], object], str]] = {
        "stop": (lambda: control.stop(round), f"Round {pk} stops, and can be resumed."),
        "cancel": (lambda: control.cancel(round), f"Round {pk} is cancelled."),
        "resume": (
            lambda: control.resume(round, values["hours"], max_cost=values["max_cost"]),
            f"Round {pk} is resumed.",
        ),
        "widen": (lambda: control.widen(round, allow_cpu=True, anywhere=True), "It takes any machine now."),
        "examine": (lambda: control.examine(round), "The partial adapter sits the exam."),
        "export": (
            lambda: making.ensure(round, None if quant == "adapter" else quant),
            "The export is listed under “Use it”.",
        ),
        "remove": (lambda: control.remove(round), f"Round {pk} is removed."),
        "request": (lambda: promotions.request(round, values["reason"]), "Staff have your request."),
        "withdraw": (lambda: promotions.withdraw(round), "The request is withdrawn."),
        "decline": (
            lambda: promotions.decline(request.user, round, values["reason"]),
            "Declined. Its owner is told.",
        ),
        "name": (lambda: control.describe(round, naming(request)), "The name and the notes are saved."),
        "publish": (
            lambda: publishing.begin(
                request.user, round, request.POST.get("repository", ""), "public" in request.POST
            ),
            "It is being sent to Hugging Face.",
        ),
        "sit": (lambda: evidence.queue_missing(round), "The missing sitting is queued."),
    }
    if action not in actions:
        raise Http404
    perform, done = actions[action]
    perform()
    messages.success(request, done)
    if action in ("request", "sit"):
        return redirect("promotion", pk)
    return redirect(round.project if action == "remove" else round)


@require_POST
@login_required
def remove_export(request: SignedIn, pk: int) -> HttpResponse:
    export = Export.objects.reach(request, pk)
    removal.remove(export)
    messages.success(request, f"The {export} is removed.")
    return redirect(export.round)


@login_required
def model_card(request: SignedIn, pk: int) -> HttpResponseBase:
    written = card.write(Round.objects.with_status().reach(request, pk))
    return downloads.stream(iter([written.text.encode()]), written.name, "text/markdown; charset=utf-8")


@login_required
def config(request: SignedIn, pk: int) -> HttpResponseBase:
    text = configs.write(Round.objects.with_status().reach(request, pk))
    return downloads.stream(iter([text.encode()]), f"round-{pk}.toml", "application/toml")


@login_required
def compare_page(request: SignedIn) -> HttpResponse:
    rounds = comparing.find(request.user, sorted(map(number_in, request.GET.getlist("round"))))
    found, sittings = comparing.of(rounds), comparing.sittings_of(rounds)
    lines = evidence.lines(sittings[-1], *sittings[:-1]) if len(sittings) > 1 else []
    differing = [line for line in lines if len({answer.text for _, answer, _ in line.answers}) > 1]
    guards = dict.fromkeys(each.sitting.exam for round in rounds for each in round.guardings.all())
    shown = request.GET.get("show", "")
    context = {
        "columns": list(zip(rounds, found.rounds, strict=True)),
        "same_exam": found.same_exam,
        "settings": [(name, [each.settings[name] for each in found.rounds]) for name in found.differing],
        "guards": [
            (
                exam,
                [
                    next((g.sitting.score for g in r.guardings.all() if g.sitting.exam == exam), None)
                    for r in rounds
                ],
            )
            for exam in guards
        ],
        "sittings": sittings,
        "exam": sittings[0].exam if lines else None,
        "filters": [("", "They differ", len(differing)), ("all", "All", len(lines))],
        "shown": shown,
        "page": Paginator(lines if shown else differing, CHANGES_SHOWN).get_page(request.GET.get("page")),
    }
    return render(request, "rounds/compare.html", context)


@login_required
def promotion_page(request: SignedIn, pk: int) -> HttpResponse:
    """The owner sees the same evidence as staff, and can only ask."""
    round = Round.objects.with_status().reach(request, pk)
    if request.method == "POST":
        values = given(request)
        promotions.promote(
            request.user,
            round,
            values["reason"],
            values["override"],
            values["live"] or 0,
            values["fingerprint"],
        )
        messages.success(request, f"Round {pk} is live.")
        return redirect(round.project)
    verdict = evidence.verdict_now(round)
    context = {
        "round": round,
        "verdict": verdict,
        "live": promotions.live_id(round.project),
        "exam": round.present_exam,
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
