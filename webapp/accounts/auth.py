"""How the API knows an owner: by a bearer token, or by the session of one of the hub's own pages."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from django.contrib.auth.decorators import login_required
from django.http import HttpRequest, HttpResponse
from ninja.security import HttpBearer, SessionAuth

from nodeagent.protocol.errors import Refusal
from webapp.accounts.models import ApiToken, User


class SignedIn(HttpRequest):
    """For annotations: a request that has passed `login_required` or the API's authentication."""

    user: User
    auth: User


def staff_only(view: Callable[..., HttpResponse]) -> Callable[..., HttpResponse]:
    @login_required
    @wraps(view)
    def guarded(request: SignedIn, **kwargs: Any) -> HttpResponse:
        if not request.user.is_staff:
            raise Refusal("Only staff can do this.", 403)
        return view(request, **kwargs)

    return guarded


class TokenAuth(HttpBearer):
    def authenticate(self, request: HttpRequest, token: str) -> User | None:
        found = ApiToken.use(token)
        return found.owner if found else None


class PageAuth(SessionAuth):
    def __call__(self, request: HttpRequest) -> Any:
        # Otherwise a wrong token would be answered with a complaint about CSRF.
        return (
            super().__call__(request) if hasattr(request, "user") and request.user.is_authenticated else None
        )


OWNER = [TokenAuth(), PageAuth()]
