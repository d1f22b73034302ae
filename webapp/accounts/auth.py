"""How the API knows an owner: by a bearer token, or by the session of one of the hub's own pages."""

from typing import Any

from django.http import HttpRequest
from ninja.security import HttpBearer, SessionAuth

from webapp.accounts.models import User
from webapp.accounts.secrets import digest


class SignedIn(HttpRequest):
    """For annotations: a request that has passed `login_required` or the API's authentication."""

    user: User
    auth: User


class TokenAuth(HttpBearer):
    def authenticate(self, request: HttpRequest, token: str) -> User | None:
        return User.objects.filter(is_active=True, tokens__digest=digest(token)).first()


class PageAuth(SessionAuth):
    def __call__(self, request: HttpRequest) -> Any:
        # Otherwise a wrong token would be answered with a complaint about CSRF.
        return super().__call__(request) if request.user.is_authenticated else None


OWNER = [TokenAuth(), PageAuth()]
