"""The API under /api/v1/, put together from the apps' routers."""

import logging

from django.core.exceptions import ObjectDoesNotExist
from django.http import Http404, HttpRequest, HttpResponse
from ninja import NinjaAPI
from ninja.errors import AuthenticationError, HttpError, ValidationError

from machines.outages import OUTAGES, removed_meanwhile
from machines.web import machines_api, node_api, uploads_api
from nodeagent.protocol.errors import Refusal
from training.web import (
    checks_api,
    datasets_api,
    endpoints_api,
    exams_api,
    exports_api,
    projects_api,
    requests_api,
    rounds_api,
    scripts_api,
    serving_api,
)
from webapp.accounts import api as accounts_api
from webapp.accounts.auth import OWNER
from webapp.bodies import Bodies

logger = logging.getLogger(__name__)
api = NinjaAPI(title="Roundhouse", version="1", auth=OWNER, parser=Bodies(), urls_namespace="api")
for module in (
    accounts_api,
    machines_api,
    checks_api,
    uploads_api,
    node_api,
    datasets_api,
    endpoints_api,
    projects_api,
    exams_api,
    requests_api,
    rounds_api,
    exports_api,
    scripts_api,
    serving_api,
):
    api.add_router("", module.router)


def sentence(request: HttpRequest, text: str, status: int) -> HttpResponse:
    return api.create_response(request, {"detail": text}, status=status)


@api.exception_handler(Refusal)
def refused(request: HttpRequest, error: Refusal) -> HttpResponse:
    return sentence(request, str(error), error.status)


@api.exception_handler(HttpError)
def unreadable(request: HttpRequest, error: HttpError) -> HttpResponse:
    if isinstance(error.__cause__, Refusal):  # ninja wraps whatever the parser raises
        return refused(request, error.__cause__)
    return sentence(request, str(error), error.status_code)


@api.exception_handler(Http404)
def not_found(request: HttpRequest, error: Http404) -> HttpResponse:
    return sentence(request, str(error) or "There is nothing here.", 404)


@api.exception_handler(ObjectDoesNotExist)
def gone(request: HttpRequest, error: ObjectDoesNotExist) -> HttpResponse:
    return refused(request, removed_meanwhile(error))


@api.exception_handler(AuthenticationError)
def unknown(request: HttpRequest, _error: AuthenticationError) -> HttpResponse:
    return sentence(request, "The hub does not know this token. It may have been revoked.", 401)


@api.exception_handler(ValidationError)
def invalid(request: HttpRequest, error: ValidationError) -> HttpResponse:
    problems = [f"{problem['loc'][-1]}: {problem['msg']}." for problem in error.errors]
    return sentence(request, " ".join(problems), 422)


def outage(request: HttpRequest, _error: object) -> HttpResponse:
    text = "The hub cannot reach its database or its storage just now. Try again shortly."
    logger.exception(text)
    return sentence(request, text, 503)


for kind in OUTAGES:
    api.add_exception_handler(kind, outage)
