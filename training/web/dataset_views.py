"""The Datasets pages."""

from itertools import islice
from typing import Any

from django.contrib import messages
from django.contrib.auth.decorators import login_required
from django.core.paginator import Paginator
from django.http import HttpResponse, QueryDict
from django.shortcuts import redirect, render
from django.views.decorators.http import require_POST
from pydantic import ValidationError

from machines.models import Job
from nodeagent.protocol.errors import Refusal
from training.asking import questions
from training.datasets import importing, labelling, lifecycle
from training.models import Dataset, Round
from training.readers import Mapping
from training.scoring import splits
from training.scoring.gate import Thresholds
from training.web.forms import datasets_for
from webapp.accounts.auth import SignedIn

PREVIEW_ROWS, CHANGES_SHOWN = 10, 25
COLUMN_ROLES = [
    ("prompt_column", "Prompt", "Choose…"),
    ("answer_column", "Answer", "Choose…"),
    ("input_column", "Add after the prompt", "Nothing"),
    ("group_column", "Keep together in a split", "Rows with the same prompt"),
]
ENCODINGS = {
    "utf-8": "Unicode",
    "utf-16": "Unicode, as Excel saves it",
    "cp1252": "Western European",
    "cp1250": "Central European",
    "cp1251": "Cyrillic",
    "gb18030": "Chinese, simplified (GBK)",
    "big5hkscs": "Chinese, traditional",
    "cp932": "Japanese (Shift JIS)",
    "cp949": "Korean",
}


def mapping_in(values: QueryDict) -> Mapping:
    try:
        return Mapping.model_validate(
            {name: values[name] for name in Mapping.model_fields if values.get(name)}
        )
    except ValidationError:
        raise Refusal("The header's line must be a whole number, such as 3.", field="header_row") from None


@login_required
def datasets_page(request: SignedIn) -> HttpResponse:
    page = Paginator(
        Dataset.objects.visible_to(request.user).select_related("source", "job", "owner"), 50
    ).get_page(request.GET.get("page"))
    return render(request, "datasets/datasets.html", {"page": page})


@login_required
def dataset_page(request: SignedIn, pk: int) -> HttpResponse:
    dataset = Dataset.objects.reach(request, pk, owners=True)
    mapping = dataset.findings.mapping if dataset.report else Mapping(**dataset.mapping)
    context = {
        "dataset": dataset,
        "report": dataset.findings if dataset.report else None,
        "rows": list(islice(dataset.rows(), PREVIEW_ROWS)) if dataset.file and dataset.file.is_there else [],
        **(labelling_context(dataset.job) if dataset.job else {}),
        "too_small": bool(dataset.report)
        and splits.exam_size(dataset.findings.groups) < Thresholds.min_groups,
        "mapping": mapping,
        "owns": request.user.is_staff or request.user == dataset.owner,
        "derived": Dataset.objects.visible_to(request.user).filter(origin=dataset)[:30],
        **versions_context(request, dataset),
        "encodings": ENCODINGS,
        "roles": [(name, label, empty, getattr(mapping, name)) for name, label, empty in COLUMN_ROLES],
    }
    return render(request, "datasets/dataset.html", context)


def versions_context(request: SignedIn, dataset: Dataset) -> dict[str, Any]:
    visible, user = Dataset.objects.visible_to(request.user), request.user
    changes = (
        list(dataset.changed_rows()) if dataset.file and dataset.changes and dataset.changes.is_there else []
    )
    context = {
        "parent": visible.filter(pk=dataset.parent_id or 0).first(),
        "later": visible.filter(parent=dataset).exclude(state=Dataset.State.FAILED)[:30],
        "page": Paginator(changes, CHANGES_SHOWN).get_page(request.GET.get("page")),
    }
    if dataset.state != Dataset.State.READY or not visible.editable_by(user).filter(pk=dataset.pk).exists():
        return context
    rounds = Round.objects.editable_by(user).filter(project__data=dataset).exclude(adapter=None)
    return context | {
        "edits": True,
        "home": dataset.projects.editable_by(user).last()
        if dataset.version > 1 or user != dataset.owner
        else None,
        "fixes": [each for each in datasets_for(user, None) if each != dataset and each.source_id],
        "checkers": rounds.select_related("project")[:30] if dataset.findings.kind == "chat" else [],
    }


def labelling_context(job: Job) -> dict[str, Any]:
    asking = job.asking
    context = {"job": job, "asking": asking, "progress": labelling.progress(job)}
    return context | {
        "sample": list(questions.of(asking, asking.sample)),
        "is_preview": job.cause == asking.PREVIEW,
    }


@login_required
def preview(request: SignedIn, pk: int) -> HttpResponse:
    dataset = Dataset.objects.managed(request.user, pk)  # it shows columns that were never imported
    try:
        columns, rows = importing.preview(dataset, mapping_in(request.GET))
    except Refusal as refusal:
        columns, rows = [], refusal
    shown = {"problem": str(rows)} if isinstance(rows, Refusal) else {"rows": rows}
    return render(request, "datasets/_preview.html", {"columns": columns, **shown})


@require_POST
@login_required
def act(request: SignedIn, pk: int) -> HttpResponse:
    dataset = Dataset.objects.reach(request, pk, owners=True)
    if "delete" in request.POST:
        lifecycle.delete(dataset)
        messages.success(request, f"{dataset} is deleted.")
        return redirect("datasets")
    if "confirm" in request.POST:
        lifecycle.confirm(dataset)
        messages.success(request, f"{dataset} goes on without those rows.")
    else:
        lifecycle.remap(dataset, mapping_in(request.POST))
        messages.success(request, f"{dataset} is read again, with those choices.")
    return redirect(f"{dataset.get_absolute_url()}?{request.GET.urlencode()}".rstrip("?"))
