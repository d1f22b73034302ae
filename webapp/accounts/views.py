from django import forms
from django.contrib import messages
from django.contrib.auth import login
from django.contrib.auth.decorators import login_required
from django.contrib.auth.forms import UserCreationForm
from django.db import transaction
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_POST

from nodeagent.protocol.errors import Refusal
from webapp.accounts import address, first_account
from webapp.accounts.auth import SignedIn
from webapp.accounts.models import ApiToken, User


class FirstAccountForm(UserCreationForm):
    class Meta:
        model = User
        fields = ["username"]


class TokenForm(forms.Form):
    name = forms.CharField(max_length=100, initial="command line")


@transaction.atomic  # so that the link cannot be used twice at once
def setup(request: HttpRequest, secret: str) -> HttpResponse:
    if not first_account.accepts(secret):
        raise Refusal("This link has been used, or is not whole. Sign in instead.", 404)
    form = FirstAccountForm(request.POST or None, instance=User(is_staff=True, is_superuser=True))
    if form.is_valid():
        login(request, form.save(), "django.contrib.auth.backends.ModelBackend")
        return redirect("projects")
    return render(request, "accounts/setup.html", {"form": form})


@login_required
def account(request: SignedIn) -> HttpResponse:
    form = TokenForm(request.POST or None)
    minted = ApiToken.mint(request.user, form.cleaned_data["name"]) if form.is_valid() else None
    context = {
        "form": form,
        "minted": minted,
        "tokens": request.user.tokens.all(),
        "url": address.of(request),
    }
    return render(request, "accounts/account.html", context)


@require_POST
@login_required
def revoke_token(request: SignedIn, pk: int) -> HttpResponse:
    ApiToken.objects.find(request.user, pk).delete()
    return redirect("account")


@require_POST
@login_required
def public_url(request: SignedIn) -> HttpResponse:
    if not request.user.is_staff:
        raise Refusal("Only staff can set the hub's public URL.", 403)
    address.set_public(request.POST.get("url", ""))
    messages.success(request, f"New join lines use {address.of(request)}.")
    return redirect("machines")
