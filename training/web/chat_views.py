"""The playground's page, and the routes under /v1/ that it shares with OpenAI's clients."""

import time
from collections.abc import Callable, Coroutine
from functools import wraps
from typing import Any

from django.contrib.auth.decorators import login_required
from django.http import HttpRequest, HttpResponse, HttpResponseBase, JsonResponse, StreamingHttpResponse
from django.shortcuts import render
from django.views.decorators.csrf import csrf_exempt
from ninja.errors import HttpError

from machines.outages import OUTAGES
from nodeagent.protocol.errors import Refusal
from training.chat import app_tokens, completions, jobs, names, playground
from training.chat.app_tokens import Caller
from training.chat.exchanges import Exchange
from training.chat.threads import in_thread
from training.models import Project, Round
from webapp.accounts import address
from webapp.accounts.auth import OWNER, SignedIn

View = Callable[..., Coroutine[Any, Any, HttpResponseBase]]
UNBUFFERED = {"Cache-Control": "no-cache, no-transform", "X-Accel-Buffering": "no"}


@login_required
def playground_page(request: SignedIn, pk: int) -> HttpResponse:
    project = Project.objects.find(request.user, pk)
    context = playground.context(project, request.user, request.GET.get("round", ""))
    return render(request, "chat/playground.html", context | {"url": address.of(request)})


def route(method: str) -> Callable[[View], View]:
    """Refuses as OpenAI does. The API's own authentication checks a page's CSRF token."""

    def decorate(view: View) -> View:
        @csrf_exempt
        @wraps(view)
        async def routed(request: HttpRequest, **arguments: str) -> HttpResponseBase:
            try:
                if method not in (request.method, "*"):
                    await in_thread(caller_of, request)
                    raise Refusal(f"This takes {method}, not {request.method}.", 405)
                return await view(request, **arguments)
            except OUTAGES:
                return refused(Refusal("The hub cannot reach its database just now. Try again shortly.", 503))
            except Refusal as refusal:
                return refused(refusal)

        return routed

    return decorate


def refused(refusal: Refusal) -> HttpResponse:
    # OpenAI's clients would ask twice more, and only then say that no machine is free.
    headers = {"X-Should-Retry": "false"} if isinstance(refusal, jobs.NoMachine) else {}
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
        caller = user and Caller(user)
    if not caller:
        raise Refusal("Give an API token of this hub as the API key. The Account page makes one.", 401)
    return caller


@route("POST")
async def complete(request: HttpRequest) -> HttpResponseBase:
    began = time.monotonic()
    answer = await (await in_thread(lambda: Exchange(caller_of(request), request.body, began))).answer()
    if isinstance(answer, dict):
        return JsonResponse(answer)
    return StreamingHttpResponse(answer, content_type="text/event-stream", headers=UNBUFFERED)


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


@route("*")
async def unknown(request: HttpRequest, name: str) -> HttpResponseBase:
    await in_thread(caller_of, request)
    raise Refusal("Of OpenAI's API, the hub has /v1/chat/completions and /v1/models.", 404)


def described(name: str, made: Round | Project) -> dict[str, Any]:
    owner = made.owner if isinstance(made, Project) else made.project.owner
    return {
        "id": name,
        "object": "model",
        "created": int(made.created_at.timestamp()),
        "owned_by": owner.username,
    }
