"""The playground's page, and the routes under /v1/ that it shares with OpenAI's clients."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from functools import wraps
from typing import Any

from django.conf import settings
from django.contrib.auth.decorators import login_required
from django.http import HttpRequest, HttpResponse, HttpResponseBase, JsonResponse, StreamingHttpResponse
from django.shortcuts import render
from django.views.decorators.csrf import csrf_exempt
from ninja.errors import HttpError
from pydantic import Field

from machines.outages import OUTAGES
from nodeagent.protocol.errors import Refusal
from training.chat import app_tokens, completions, jobs, names, playground, requests, serving, teacher
from training.chat.app_tokens import Caller
from training.chat.exchanges import Exchange
from training.chat.recording import recorder
from training.chat.threads import in_thread
from training.models import KeptRequest, Project, Round
from training.options import Feedback, Name
from training.requests import feedback
from webapp.accounts import address
from webapp.accounts.auth import OWNER, SignedIn

View = Callable[..., Coroutine[Any, Any, HttpResponseBase]]
UNBUFFERED = {"Cache-Control": "no-cache, no-transform", "X-Accel-Buffering": "no"}


@login_required
def playground_page(request: SignedIn, pk: int) -> HttpResponse:
    project = Project.objects.reach(request, pk)
    context = playground.context(project, request.user, request.GET.get("round", ""))
    may = project.access(request.user)
    keeps = may.edits and may.requests and serving.of(project).keep_days
    return render(request, "chat/playground.html", context | {"url": address.of(request), "keeps": keeps})


def route(*methods: str) -> Callable[[View], View]:
    """Refuses as OpenAI does. The API's own authentication checks a page's CSRF token."""

    def decorate(view: View) -> View:
        @csrf_exempt
        @wraps(view)
        async def routed(request: HttpRequest, **arguments: str) -> HttpResponseBase:
            try:
                if methods and request.method not in methods:
                    await in_thread(caller_of, request)
                    raise Refusal(f"This takes {' or '.join(methods)}, not {request.method}.", 405)
                return await view(request, **arguments)
            except OUTAGES:
                return refused(Refusal("The hub cannot reach its database just now. Try again shortly.", 503))
            except Refusal as refusal:
                return refused(refusal)

        return routed

    return decorate


def refused(refusal: Refusal) -> HttpResponse:
    # OpenAI's clients would ask twice more, and only then say what the hub knows now.
    headers = {"X-Should-Retry": "false"} if isinstance(refusal, jobs.NoMachine | teacher.Away) else {}
    headers |= {"Retry-After": str(refusal.retry_after)} if isinstance(refusal, app_tokens.TooMany) else {}
    return JsonResponse(completions.error(refusal), status=refusal.status, headers=headers)


def caller_of(request: HttpRequest) -> Caller:
    scheme, _, token = request.META.get("HTTP_AUTHORIZATION", "").partition(" ")
    if scheme.lower() == "bearer" and token.startswith(f"{app_tokens.PREFIX}_"):
        caller = app_tokens.use(token)
    else:
        try:
            user = next(filter(None, (auth(request) for auth in OWNER)), None)
        except HttpError as error:
            raise Refusal(str(error), error.status_code) from None
        caller = user and Caller(user, on_a_page=not token)
    if not caller:
        raise Refusal("Give an API token of this hub as the API key. The Account page makes one.", 401)
    return caller


@route("POST")
async def complete(request: HttpRequest) -> HttpResponseBase:
    began, hops = time.monotonic(), request.headers.get(teacher.HOPS, "")
    passed = int(hops[:2]) if hops.isascii() and hops.isdecimal() else 0
    answer = await (
        await in_thread(lambda: Exchange(caller_of(request), request.body, began, passed))
    ).answer()
    if isinstance(answer, dict):
        return JsonResponse(answer)
    return StreamingHttpResponse(answer, content_type="text/event-stream", headers=UNBUFFERED)


class NamedFeedback(Feedback):
    id: Name = Field(min_length=1)


@route("POST")
async def give_feedback(request: HttpRequest) -> HttpResponseBase:
    def give() -> KeptRequest | None:
        recorder.write()
        app, own = caller.app, KeptRequest.objects.filter(uid=given.id).order_by("-pk")
        found = (
            own.filter(project=app.project_id, token=app.pk) if app else own.editable_by(caller.user)
        ).first()
        return found and feedback.give(found, given, None if app else caller.user)

    caller = await in_thread(caller_of, request)
    fields = {name: value for name, value in requests.document(request.body).items() if value is not None}
    given, until = requests.parse(NamedFeedback, fields), time.monotonic() + 3 * settings.RECORD_SECONDS
    while not (kept := await in_thread(give)):
        if time.monotonic() >= until:
            raise Refusal("No kept request has this id. Feedback needs a project that keeps requests.", 404)
        await asyncio.sleep(0.5)  # another process may have served it, and not written it yet
    return JsonResponse(
        {"id": given.id, "object": "feedback", "accepted": kept.feedback == kept.Feedback.ACCEPTED}
    )


@route("GET")
async def models(request: HttpRequest) -> HttpResponseBase:
    def listing() -> list[dict[str, Any]]:
        if (caller := caller_of(request)).app:
            return [described(caller.app.project.name, caller.app.project)]
        return [described(*each) for each in names.listing(caller.user).items()]

    return JsonResponse({"object": "list", "data": await in_thread(listing)})


@route("GET")
async def model(request: HttpRequest, name: str) -> HttpResponseBase:
    def find() -> dict[str, Any]:
        project = (caller := caller_of(request)).project(name)
        return described(name, project if caller.app else names.find(project, name).round)

    return JsonResponse(await in_thread(find))


@route()
async def unknown(request: HttpRequest, name: str) -> HttpResponseBase:
    await in_thread(caller_of, request)
    raise Refusal(
        "Of OpenAI's API, the hub has /v1/chat/completions, /v1/models, /v1/files and /v1/fine_tuning/jobs, "
        "and its own /v1/feedback.",
        404,
    )


def described(name: str, made: Round | Project) -> dict[str, Any]:
    owner = made.owner if isinstance(made, Project) else made.project.owner
    return {
        "id": name,
        "object": "model",
        "created": int(made.created_at.timestamp()),
        "owned_by": owner.username,
    }
