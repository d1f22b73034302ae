"""The pages of projects, trials and sittings."""

import shlex
from typing import Any

from django.contrib import messages
from django.contrib.auth.decorators import login_required
from django.core.paginator import Paginator
from django.db.models import OuterRef, Subquery
from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.utils import timezone
from django.views.decorators.http import require_POST

from machines.models import Machine
from nodeagent.protocol import scorers
from nodeagent.protocol.errors import Refusal
from training import promotions, trials
from training.chat import serving, thresholds, traffic
from training.datasets import editing
from training.exams import choices, evidence, holdout, labels, sittings, versions
from training.models import Dataset, Endpoint, Project, Round, Sitting, Trial
from training.rounds import log
from training.web.forms import JudgeForm, ShortRoundForm, number_in
from training.web.round_views import given
from webapp.accounts import address
from webapp.accounts.auth import SignedIn
from webapp.forms import cleaned

PAGE_ROWS = 50


@login_required
def projects_page(request: SignedIn) -> HttpResponse:
    user = request.user
    projects = Project.objects.visible_to(user).select_related(
        "owner", "exam", "live__round__adapter", "live__round__job"
    )
    last = Subquery(Round.objects.filter(project=OuterRef("pk")).values("pk")[:1])
    page = Paginator(projects.annotate(newest_round=last), PAGE_ROWS).get_page(request.GET.get("page"))
    rounds, shown = Round.objects.visible_to(user), list(page)
    newest_ids = [project.newest_round for project in shown]  # type: ignore[attr-defined]
    newest = Round.objects.with_status().in_bulk(newest_ids)
    context = {
        "page": page,
        "projects": list(zip(shown, sittings.of_each_live(shown), map(newest.get, newest_ids), strict=True)),
        "running": rounds.unfinished().with_status()[:PAGE_ROWS],
        "candidates": rounds.exclude(requested_at=None).count() if user.is_staff else 0,
        "has_machine": Machine.objects.owned_by(user).active().listed().exists()
        or Machine.objects.active().filter(shared=True).exists(),
        "has_dataset": Dataset.objects.owned_by(user).filter(state=Dataset.State.READY).exists(),
        "has_round": Round.objects.owned_by(user).exists() or user.memberships.exists(),
    }
    return render(request, "projects/projects.html", context)


@login_required
def project_page(request: SignedIn, pk: int) -> HttpResponse:
    project = Project.objects.reach(request, pk)
    context = {
        "project": project,
        "url": address.of(request),
        "ollama_line": f"roundhouse ollama {shlex.quote(str(project))}",
        "live": sittings.live_round(project),
        "live_sitting": sittings.of_live(project),
        "page": Paginator(project.rounds.with_status(), PAGE_ROWS).get_page(request.GET.get("page")),
        "trials": project.trials.with_entries()[:20],
        "promotions": project.promotions.select_related("by", "round")[:PAGE_ROWS],
        "scores": scores(project),
        "takeover": takeover(project),
        "endpoints": Endpoint.objects.owned_by(project.owner) if project.access(request.user).edits else [],
        "scorers": [(name, scorers.SCORERS[name].label) for name in scorers.FOR_ANSWERS]
        if project.exam and project.exam.answer_limit
        else [],
    }
    return render(request, "projects/project.html", context)


def takeover(project: Project) -> dict[str, Any]:
    """Nothing, for a project that has never had a teacher answer."""
    periods, now = traffic.history(project.pk, timezone.now()), serving.of(project)
    if not (total := traffic.total(periods))["teacher"]:
        return {}
    ends = [*(start for start, _ in periods[1:]), timezone.now()]  # so that a promotion precedes its effect
    promotions = project.promotions.filter(at__gte=periods[0][0])[:PAGE_ROWS]
    return {
        "total": traffic.summary(total),
        "standing": thresholds.standing(now),
        "drifted": bool(now.drift),
        "bound": now.max_error if total["checked"] or now.route == now.Route.SURE else None,
        "points": [
            {"at": at} | traffic.summary(counts) for at, (_, counts) in zip(ends, periods, strict=True)
        ],
        "promotions": [{"at": each.at, "round": each.round_id} for each in promotions],
    }


def scores(project: Project) -> dict[str, Any]:
    """On the present exam only, since scores on different exams say nothing of each other."""
    if not (exam := project.exam or project.preference_exam):
        return {}
    scored = exam.sittings.filter(proven_exports=None, job__kind="exam").exclude(score=None)
    sat = {
        each.adapter.sha256: each
        for each in scored.exclude(adapter=None).select_related("adapter")
        if each.adapter
    }
    promoted = set(project.promotions.values_list("round", flat=True))
    rounds = project.rounds.filter(adapter__sha256__in=sat).values_list("pk", "adapter__sha256")[:100]
    points = [
        {"round": pk, "promoted": pk in promoted}
        | {k: (sat[digest].figures or {})[k] for k in ("score", "low", "high")}
        for pk, digest in rounds
    ]
    return {"points": points[::-1], "unit": exam.scoring.unit} if points else {}


@require_POST
@login_required
def change_exam(request: SignedIn, pk: int) -> HttpResponse:
    project, scorer = Project.objects.reach(request, pk), request.POST.get("scorer")
    judging = cleaned(JudgeForm(request.POST)) if scorer == scorers.JUDGE else {}
    exam = (
        versions.change_scorer(request.user, project, scorer, **judging)
        if scorer
        else holdout.refresh(project)
    )
    messages.success(request, f"The project's exam is now version {exam.version}.")
    return redirect(project)


@require_POST
@login_required
def rollback(request: SignedIn, pk: int) -> HttpResponse:
    project, values = Project.objects.reach(request, pk), given(request)
    record = promotions.rollback(request.user, project, values["reason"], values["live"] or 0)
    messages.success(request, f"Rolled back to {record.round or 'no adapter'}.")
    return redirect(project)


@login_required
def trial_page(request: SignedIn, pk: int) -> HttpResponse:
    trial = Trial.objects.with_entries().reach(request, pk)
    if request.method == "POST":
        if "cancel" in request.POST:
            trials.cancel(trial)
            messages.success(request, f"Trial {pk} is cancelled.")
        else:
            trials.train(trial, steps := cleaned(ShortRoundForm(request.POST))["steps"], request.user)
            messages.success(request, f"Each student gets a round of {steps:,} steps.")
        return redirect(trial)
    return render(request, "projects/trial.html", {"trial": trial, "can_train": trials.can_train(trial)})


@login_required
def sitting_page(request: SignedIn, pk: int) -> HttpResponse:
    """With `against`, this is Compare."""
    sitting, against = Sitting.objects.reach(request, pk), request.GET.get("against", "")
    other = Sitting.objects.find(request.user, number_in(against)) if against.isdecimal() else None
    if request.method == "POST":
        return correct(request, sitting)
    context: dict[str, Any] = {"sitting": sitting, "other": other, "exam": sitting.exam}
    if sitting.figures or other:
        lines, shown = evidence.lines(sitting, other), request.GET.get("show", "")
        chosen = [line for line in lines if shown in ("", line.change)]
        filters = (
            {"fixed": "Fixed", "broken": "Broken", "both-wrong": "Both wrong"}
            if other
            else {"both-wrong": "Wrong"}
        )
        counts = [
            (name, label, sum(line.change == name for line in lines)) for name, label in filters.items()
        ]
        if sitting.exam.scoring.compare and not other:
            counts.append(("doubtful", "Doubtful labels", len(doubtful := evidence.doubtful(lines))))
            chosen = doubtful if shown == "doubtful" else chosen
        if sitting.exam.scoring.compare and sitting.exam.project.access(request.user).edits:
            drafts = labels.drafted(request.user, sitting)
            context |= {"corrects": True, "unsaved": sum(map(len, drafts.values()))}
            context["drafted"] = {row.get("key") for own in drafts.values() for row in own}
        context |= {
            "page": Paginator(chosen, PAGE_ROWS).get_page(request.GET.get("page")),
            "shown": shown,
            "filters": [("", "All", len(lines)), *counts],
            "sittings": [other, sitting] if other else [sitting],
            "preferred": choices.preferred(sitting, other) if other else None,
            "others": sitting.exam.sittings.exclude(pk=pk)
            .filter(figures__isnull=False)
            .select_related("job")
            .order_by("-pk")[:100],
        }
    else:
        context["log"] = log.before(sitting.jobs, log.end(sitting.jobs)).lines[-50:]
    return render(request, "projects/sitting.html", context)


def correct(request: SignedIn, sitting: Sitting) -> HttpResponse:
    if "save" not in request.POST:
        labels.accept_answer(request.user, sitting, row := number_in(request.POST.get("row", "")) - 1)
        messages.success(request, "The model's answer becomes the label when you save.")
        return redirect(f"{request.get_full_path()}#row-{row + 1}")
    if not (drafts := labels.drafted(request.user, sitting)):
        raise Refusal("You have no corrections that wait to be saved.", 409)
    saved = [editing.save(request.user, each, corrects=sitting.exam.project) for each in drafts]
    messages.success(
        request, f"Saved as {'; '.join(map(str, saved))}. An exam with these rows gets a new version."
    )
    return redirect(saved[0])
