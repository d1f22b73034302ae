"""Wrong passwords are limited for each name. A browser that has signed in under a name before is counted
apart, so a stranger who uses up a name's tries does not keep its owner out."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import wraps
from typing import Any

from django.conf import settings
from django.core.exceptions import ValidationError
from django.http import HttpRequest, HttpResponseBase
from django.urls import reverse
from django.utils import timezone

from webapp.accounts import tries

COOKIE = "signed_in_before"
REMEMBERED = timedelta(days=365)

View = Callable[..., HttpResponseBase]


def remembering(view: View) -> View:
    """For the views that sign someone in."""

    @wraps(view)
    def remember(request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponseBase:
        response = view(request, *args, **kwargs)
        if request.user.is_authenticated:
            name = request.user.get_username().encode().hex()  # a name need not be ASCII
            where: dict[str, Any] = {"path": reverse("sign-in"), "httponly": True, "samesite": "Lax"}
            response.set_signed_cookie(COOKIE, name, max_age=REMEMBERED, **where)
        return response

    return remember


def allowance(request: HttpRequest, name: str) -> str:
    known = request.get_signed_cookie(COOKIE, None, max_age=REMEMBERED) == name.encode().hex()
    return f"{'known' if known else 'new'} browser {name}"


@contextmanager
def password_try(key: str) -> Iterator[None]:
    """Around a form's check of a password, which raises if it is wrong."""
    try:
        tries.take(key, settings.SIGN_IN_TRIES, "wrong passwords", timezone.now())
    except tries.TooMany as refusal:
        raise ValidationError(str(refusal), "too_many") from None
    yield
    tries.give_back(key)
