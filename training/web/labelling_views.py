"""The page that has a teacher try a dataset's prompts, and the buttons of a labelling."""

from contextlib import suppress

from django.contrib import messages
from django.contrib.auth.decorators import login_required
from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_POST

from nodeagent.protocol.errors import Refusal
from training.datasets import labelling, lifecycle
from training.models import Dataset, Endpoint
from training.options import NewLabelling
from training.web.forms import TeacherForm, is_id, told
from training.web.round_views import given
from webapp.accounts.auth import SignedIn
from webapp.forms import errors_at_fields


@login_required
def label_page(request: SignedIn, pk: int) -> HttpResponse:
    """With `change`, it starts from that labelling's brief, and takes its place if that was only a sample."""
    prompts, change = Dataset.objects.managed(request.user, pk), request.GET.get("change", "")
    earlier = prompts.labelled.filter(pk=change).first() if is_id(change) else None
    endpoints = list(Endpoint.objects.owned_by(prompts.owner))
    initial = (
        told(earlier.job.asking.brief) if earlier and earlier.job else {"teacher": next(iter(endpoints), "")}
    )
    form = TeacherForm(request.POST or None, initial=initial, label_suffix="")
    if form.is_valid():
        with errors_at_fields(form):
            dataset = labelling.request(
                request.user, prompts, NewLabelling(**form.cleaned_data, preview=True)
            )
            if earlier and earlier != dataset and earlier.job and earlier.job.asking.only_sample:
                with suppress(Refusal):
                    lifecycle.delete(earlier)
            is_sample = dataset.job and dataset.job.asking.only_sample
            messages.success(
                request, "The teacher tries a sample." if is_sample else "You have asked for this before."
            )
            return redirect(dataset)
    return render(request, "datasets/label.html", {"dataset": prompts, "form": form, "endpoints": endpoints})


@require_POST
@login_required
def act(request: SignedIn, pk: int) -> HttpResponse:
    dataset = Dataset.objects.reach(request, pk, owners=True)
    if "stop" in request.POST:
        labelling.stop(dataset)
        messages.success(request, "The labelling stops, and can be resumed.")
    else:
        labelling.resume(dataset, given(request)["max_cost"])
        messages.success(request, "The teacher goes on to the other rows.")
    return redirect(dataset)
