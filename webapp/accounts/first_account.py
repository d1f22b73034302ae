"""The link that creates the first account. It works until someone can sign in with a password."""

from django.contrib.auth.hashers import UNUSABLE_PASSWORD_PREFIX
from django.urls import reverse
from django.utils.crypto import constant_time_compare, salted_hmac

from nodeagent.protocol.errors import Refusal
from webapp.accounts.models import Hub, User


def is_wanted() -> bool:
    return not User.objects.exclude(password__startswith=UNUSABLE_PASSWORD_PREFIX).exists()


def secret() -> str:
    return salted_hmac("first account", Hub.get().uid.hex, algorithm="sha256").hexdigest()[:32]


def path() -> str:
    return reverse("setup", args=[secret()])


def require(given: str) -> None:
    if not (constant_time_compare(given, secret()) and is_wanted()):
        raise Refusal("This link has been used, or is not whole. Sign in instead.", 404)
