"""The Machines pages, and the node script's address."""

from datetime import timedelta

from django import forms
from django.contrib import messages
from django.contrib.auth.decorators import login_required
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_POST

from machines.fleet import joining, offers, script
from machines.models import JoinCode, Machine
from machines.models.fleet import Kind
from machines.web.machines_api import MAX_CODE_HOURS
from nodeagent.protocol.errors import Refusal
from webapp.accounts import address
from webapp.accounts.auth import SignedIn
from webapp.accounts.models import Hub
from webapp.accounts.secrets import digest


class CodeForm(forms.Form):
    kind = forms.ChoiceField(choices=Kind.choices)
    name = forms.CharField(label="Machine's name", required=False, help_text="Its host name, if left empty.")
    hours = forms.FloatField(
        label="Good for (hours)",
        required=False,
        min_value=0.01,
        max_value=MAX_CODE_HOURS,
        help_text="24 hours for a shell and 7 days for Colab, if left empty.",
    )
    reusable = forms.NullBooleanField(
        label="Uses",
        required=False,
        widget=forms.Select(
            choices=[
                ("", "Once for a shell, any number for Colab"),
                ("false", "Once"),
                ("true", "Any number"),
            ]
        ),
        help_text="Each further use rejoins as the same machine.",
    )


class OfferForm(forms.Form):
    offered = forms.BooleanField(required=False)
    keep_free_mib = forms.IntegerField(min_value=0, max_value=2**30)


@never_cache
@login_required
def machines(request: SignedIn) -> HttpResponse:
    url, form = address.of(request), CodeForm(request.POST or None)
    context = {"form": form, "url": url, "loopback": address.is_loopback(url), "hub": Hub.get()}
    if form.is_valid():  # the line is shown in this answer and never again, so there is no redirect
        new = form.cleaned_data
        lasts = timedelta(hours=new["hours"]) if new["hours"] else None
        code, secret = joining.mint(request.user, new["kind"], new["name"], lasts, new["reusable"])
        context |= {"code": code, "line": script.line(url, secret, code.kind), "form": CodeForm()}
    context["machines"] = Machine.objects.visible_to(request.user).active().with_devices()
    context["codes"] = JoinCode.objects.visible_to(request.user).usable().select_related("machine")
    return render(request, "machines/machines.html", context)


@login_required
def machine(request: SignedIn, pk: int) -> HttpResponse:
    found = Machine.objects.with_devices().find(request.user, pk)
    attempts = found.attempts.select_related("job").order_by("-pk")[:20]
    return render(request, "machines/machine.html", {"machine": found, "attempts": attempts})


@require_POST
@login_required
def pause(request: SignedIn, pk: int) -> HttpResponse:
    found = Machine.objects.find(request.user, pk)
    offers.pause(found, request.POST.get("paused") == "yes")
    return redirect(found)


@require_POST
@login_required
def offer(request: SignedIn, pk: int, key: str) -> HttpResponse:
    found, form = Machine.objects.find(request.user, pk), OfferForm(request.POST)
    if not form.is_valid():
        raise Refusal("The memory to keep free is a whole number of MiB.")
    offers.offer(found, key, **form.cleaned_data)
    messages.success(request, f"Saved. This holds for the next job on {key}.")
    return redirect(found)


@require_POST
@login_required
def revoke(request: SignedIn, pk: int) -> HttpResponse:
    joining.revoke(Machine.objects.find(request.user, pk))
    return redirect("machines")


@require_POST
@login_required
def revoke_code(request: SignedIn, pk: int) -> HttpResponse:
    joining.revoke_code(JoinCode.objects.find(request.user, pk))
    return redirect("machines")


@never_cache
def join(request: HttpRequest, secret: str) -> HttpResponse:
    """Any code gets the script: a saved token may make it needless, and the script explains a bad one."""
    code = JoinCode.objects.filter(digest=digest(secret)).first()
    asked, public = address.as_asked(request), Hub.get().address
    # A proxy may hide the name or the scheme by which it was reached.
    proxied = "X-Forwarded-For" in request.headers or public.partition("://")[2] == request.get_host()
    text = script.render(public if public and proxied else asked, secret, code.kind if code else Kind.SHELL)
    return HttpResponse(text, content_type="text/plain; charset=utf-8")
