"""The pages on which a dataset's rows are browsed and edited."""

import json
from functools import partial
from typing import Any

from django.contrib import messages
from django.contrib.auth.decorators import login_required
from django.core.paginator import Paginator
from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.urls import reverse

from nodeagent.protocol.errors import Refusal
from training.datasets import browsing, editing
from training.exams import labels
from training.models import Dataset, Round
from training.web.forms import number_in
from webapp.accounts.auth import SignedIn

PAGE_ROWS = 50


def listing(request: SignedIn, pk: int, row: int | None = None) -> str:
    """With the search and the page that the reader came from."""
    address = f"{reverse('rows', args=[pk])}?{request.GET.urlencode()}".rstrip("?")
    return address if row is None else f"{address}#row-{row}"


@login_required
def rows_page(request: SignedIn, pk: int) -> HttpResponse:
    dataset = Dataset.objects.reach(request, pk)
    if request.method == "POST":
        return act(request, dataset)
    asked = request.GET
    wanted = browsing.Filter(asked.get("q", "").strip()[:200], asked.get("show", ""), asked.get("answer", ""))
    number = max(number_in(asked.get("page", "")), 1)
    rows, count = browsing.page(dataset, wanted, (number - 1) * PAGE_ROWS, PAGE_ROWS)
    edits, report = dataset.edits.filter(by=request.user), dataset.findings
    drafts = dict(edits.filter(row__in=[place for place, _ in rows]).values_list("row", "after"))
    offered = {
        "corrected": dataset.version > 1,
        "taught": dataset.job_id or report.teachers,
        "bad": report.bad,
    }
    context: dict[str, Any] = {
        "dataset": dataset,
        "wanted": wanted,
        "rows": [(n, json.loads(drafts[n]) if drafts.get(n) else row, drafts.get(n)) for n, row in rows],
        "page": Paginator(range(count), PAGE_ROWS).get_page(number),
        "filters": [(name, label) for name, label in browsing.FILTERS.items() if offered.get(name, True)],
        "unsaved": edits.count(),
        "edits": dataset.state == dataset.State.READY
        and Dataset.objects.editable_by(request.user).filter(pk=pk).exists(),
    }
    return render(request, "datasets/rows.html", context)


def act(request: SignedIn, dataset: Dataset) -> HttpResponse:
    given, user = request.POST, request.user
    if "save" in given or "fixes" in given:
        fixes = Dataset.objects.find(user, number_in(given["fixes"])) if "fixes" in given else None
        messages.success(request, f"{(new := editing.save(user, dataset, fixes))} is saved.")
        return redirect(new)
    if "check" in given:
        sitting = labels.check(dataset, Round.objects.reach(request, number_in(given["check"])))
        messages.success(request, f"{sitting.label.capitalize()} answers the rows of {dataset}.")
        return redirect(f"{sitting.get_absolute_url()}?show=doubtful")
    if "discard" in given:
        dataset.edits.filter(by=user).delete()
        messages.success(request, "Your changes are discarded.")
        return redirect(listing(request, dataset.pk))
    if not (place := given.get("delete") or given.get("undo")):
        raise Refusal("That form asks for nothing.")
    editing.draft(user, dataset, row := number_in(place), lambda own: None if "delete" in given else own)
    messages.success(request, "The row goes when you save." if "delete" in given else "The row is as it was.")
    return redirect(listing(request, dataset.pk, row))


@login_required
def row_page(request: SignedIn, pk: int, row: int) -> HttpResponse:
    dataset = Dataset.objects.reach(request, pk)
    editing.require_editable(dataset)
    if request.method == "POST":
        texts = [request.POST[name] for name in request.POST if name.startswith("part-")]
        good = {"good": True, "bad": False}.get(request.POST.get("rating", ""))
        editing.draft(request.user, dataset, row, partial(editing.rewritten, texts=texts, good=good))
        messages.success(request, "The change waits to be saved.")
        return redirect(listing(request, pk, row))
    draft = dataset.edits.filter(by=request.user, row=row).exclude(after="").first()
    shown = json.loads(draft.after) if draft else browsing.row_at(dataset, row)
    context = {
        "dataset": dataset,
        "row": shown,
        "parts": editing.parts_of(shown),
        "back": listing(request, pk, row),
    }
    return render(request, "datasets/row.html", context)
