"""A project's Requests tab, and the page on which requests are reviewed one after another."""

from django.contrib import messages
from django.contrib.auth.decorators import login_required
from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.urls import reverse
from django.views.decorators.http import require_POST

from nodeagent.protocol.calls import split
from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.units import many
from training.chat import serving
from training.models import Dataset, KeptRequest, Project
from training.options import Feedback
from training.requests import datasets, feedback, finding, keeping
from training.web.forms import number_in
from webapp.accounts.auth import SignedIn
from webapp.forms import validated

PAGE_ROWS = 50
MOST_COUNTED = 1000


def shown_by(request: SignedIn) -> str:
    return show if (show := request.GET.get("show", "")) in finding.FILTERS else "review"


def listing(project_id: int, show: str) -> str:
    return f"{reverse('requests', args=[project_id])}?show={show}"


@login_required
def requests_page(request: SignedIn, pk: int) -> HttpResponse:
    project, show, text = (
        Project.objects.reach(request, pk),
        shown_by(request),
        request.GET.get("q", "")[:200],
    )
    project.access(request.user).require(requests=True)
    found = finding.find(project, show, text, number_in(request.GET.get("before", "")))
    page = max(number_in(request.GET.get("page", "")), 1)
    rows = list(found.rows[(page - 1) * PAGE_ROWS : page * PAGE_ROWS + 1])
    counts = {
        name: finding.filtered(project, name).order_by()[: MOST_COUNTED + 1].count()
        for name in finding.FILTERS
    }
    context = {
        "project": project,
        "serving": serving.of(project),
        "show": show,
        "text": text,
        "rows": rows[:PAGE_ROWS],
        "previous": page - 1,
        "next": page + 1 if len(rows) > PAGE_ROWS else 0,
        "older": found.older,
        "counts": counts,
        "filters": [
            (name, label, f"{min(counts[name], MOST_COUNTED):,}{'+' * (counts[name] > MOST_COUNTED)}")
            for name, (label, *_) in finding.FILTERS.items()
        ],
    }
    return render(request, "requests/requests.html", context)


@require_POST
@login_required
def act(request: SignedIn, pk: int) -> HttpResponse:
    project, show, given = Project.objects.reach(request, pk), shown_by(request), request.POST
    project.access(request.user).require(requests=True)
    ticked = project.requests.filter(pk__in=[number_in(each) for each in given.getlist("ticked")])
    if "dataset" in given:
        messages.success(request, "A dataset is made of the requests.")
        return redirect(datasets.begin(project))
    if "accept-all" in given:
        messages.success(request, accepted(feedback.accept(project.requests.all(), request.user)))
    elif "delete-all" in given:
        messages.success(request, deleted(*keeping.delete(project, finding.filtered(project, show))))
    elif not ticked.exists():
        raise Refusal("Tick some requests first.")
    elif "accept" in given:
        messages.success(request, accepted(feedback.accept(ticked, request.user)))
    else:
        messages.success(request, deleted(*keeping.delete(project, ticked)))
    return redirect(listing(pk, show))


def accepted(count: int) -> str:
    return f"The feedback on {many(count, 'request')} is accepted."


def deleted(count: int, holding: list[Dataset]) -> str:
    named = "; ".join(f"{each} (dataset {each.pk})" for each in holding)
    still = f" These datasets still hold some, and later ones will not: {named}." if holding else ""
    return f"{many(count, 'request is', 'requests are')} deleted.{still}"


@login_required
def request_page(request: SignedIn, pk: int) -> HttpResponse:
    kept, show = KeptRequest.objects.reach(request, pk), shown_by(request)
    following = finding.after(kept, show)
    onward = f"{following.get_absolute_url()}?show={show}" if following else listing(kept.project_id, show)
    if request.method != "POST":
        context = {"kept": kept, "project": kept.project, "show": show, "onward": onward}
        return render(request, "requests/request.html", context)
    messages.success(request, review(request, kept, request.POST.get("verdict", "")))
    return redirect(onward)


def review(request: SignedIn, kept: KeptRequest, verdict: str) -> str:
    own = KeptRequest.objects.filter(pk=kept.pk)
    if verdict == "delete":
        return deleted(*keeping.delete(kept.project, own))
    if verdict == "accept":
        return accepted(feedback.accept(own, request.user))
    if verdict == "reject":
        feedback.reject(own)
        return "The app's feedback is rejected."
    if verdict in ("good", "bad"):
        feedback.give(kept, Feedback(good=verdict == "good"), request.user)
        return f"The answer is marked as {verdict}."
    other = kept.adapter_turn if kept.by_teacher else kept.teacher_turn
    correction = (
        dict(other) if verdict == "other" and other else typed(kept, request.POST.get("correction", ""))
    )
    feedback.give(kept, validated(Feedback, correction=correction), request.user)
    return "The answer is corrected."


def typed(kept: KeptRequest, text: str) -> str | dict[str, object]:
    """Where tools were offered, calls are typed as the page shows them."""
    text = text.replace("\r\n", "\n")
    words, calls = split(text) if "tools" in kept.question else (text, [])
    return {"content": words, "tool_calls": [call.as_stored() for call in calls]} if calls else text
