"""What every request passes through."""

import warnings
from typing import Any

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.middleware.csrf import CsrfViewMiddleware
from django.shortcuts import redirect, render
from django.utils.deprecation import MiddlewareMixin
from django.utils.http import url_has_allowed_host_and_scheme
from whitenoise.middleware import WhiteNoiseMiddleware

from nodeagent.protocol.errors import Refusal
from webapp.accounts.models import Hub

POLICY = (
    "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
)
# Static files are small, so it does no harm that Django reads each one whole under ASGI.
warnings.filterwarnings("ignore", "StreamingHttpResponse must consume synchronous iterators")


class StaticFiles(WhiteNoiseMiddleware):
    def add_cache_headers(self, headers: Any, path: str, url: str) -> None:
        headers["Cache-Control"] = "no-cache"  # names carry no hash, so an upgrade must be noticed


class Csrf(CsrfViewMiddleware):
    def _origin_verified(self, request: HttpRequest) -> bool:
        """A proxy may rewrite the Host header, and the public URL changes while the hub runs."""
        same_site = super()._origin_verified(request)  # type: ignore[misc]
        return same_site or request.headers["Origin"] == Hub.get().address


class Headers(MiddlewareMixin):
    def process_response(self, request: HttpRequest, response: HttpResponse) -> HttpResponse:
        if not request.path.startswith(("/admin/", "/api/v1/docs")):  # their libraries use inline code
            response.headers.setdefault("Content-Security-Policy", POLICY)
        if request.is_secure():  # one hub is often both http://127.0.0.1 and https://somewhere
            for cookie in response.cookies.values():
                cookie["secure"] = True
        return response


class Refusals(MiddlewareMixin):
    def process_exception(self, request: HttpRequest, error: Exception) -> HttpResponse | None:
        """Shows a refusal on the page where the button was pressed."""
        if not isinstance(error, Refusal):
            return None
        back = request.headers.get("Referer", "")
        if request.method == "POST" and url_has_allowed_host_and_scheme(back, request.get_host()):
            messages.error(request, str(error))
            return redirect(back)
        return render(request, "refusal.html", {"sentence": str(error)}, status=error.status)
