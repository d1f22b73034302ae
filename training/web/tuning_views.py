"""OpenAI's routes for files and fine-tuning jobs."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from django.conf import settings
from django.core.files.uploadedfile import UploadedFile
from django.core.files.uploadhandler import FileUploadHandler
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponseBase, JsonResponse
from django.http.multipartparser import MultiPartParser, MultiPartParserError

from machines.files import downloads, quota, store
from machines.models import Event, Job
from nodeagent.protocol.errors import Refusal
from training import tunings
from training.chat import names, requests
from training.chat.threads import in_thread
from training.datasets import lifecycle
from training.models import Dataset, Round, Tuning
from training.readers import Mapping
from training.web.chat_views import View, caller_of, route
from training.web.forms import number_in
from webapp.accounts.models import User

Json = dict[str, Any]
State = Job.State
STATUS = {
    State.QUEUED: "queued",
    State.RUNNING: "running",
    State.DONE: "succeeded",
    State.CANCELLED: "cancelled",
}
FRAME_BYTES = 2**16  # of a form, around its file


def owner_of(request: HttpRequest) -> User:
    if (caller := caller_of(request)).app:
        raise Refusal("An app's token can only chat and send feedback. Use an API token.", 403)
    return caller.user


def owners(*methods: str) -> Callable[[Callable[..., Json | HttpResponseBase]], View]:
    def decorate(view: Callable[..., Json | HttpResponseBase]) -> View:
        @route(*methods)
        @wraps(view, assigned=["__name__"])
        async def routed(request: HttpRequest, **arguments: str) -> HttpResponseBase:
            answer = await in_thread(lambda: view(request, owner_of(request), *arguments.values()))
            return JsonResponse(answer) if isinstance(answer, dict) else answer

        return routed

    return decorate


def listed(
    request: HttpRequest, rows: QuerySet[Any], prefix: str, describe: Callable[[Any], Json], usual: int = 20
) -> Json:
    """The newest first."""
    limit, oldest_first = (
        min(number_in(request.GET.get("limit", "")) or usual, 10_000),
        request.GET.get("order") == "asc",
    )
    if after := request.GET.get("after"):
        rows = rows.filter(**{"pk__gt" if oldest_first else "pk__lt": tunings.number_in(after, prefix)})
    found = list(rows.order_by("pk" if oldest_first else "-pk")[: limit + 1])
    return {"object": "list", "data": list(map(describe, found[:limit])), "has_more": len(found) > limit}


def admit(authorization: str, size: int) -> None:
    """The server asks this before it reads a large body."""
    (request := HttpRequest()).META["HTTP_AUTHORIZATION"] = authorization
    owner = owner_of(request)
    store.require_within(size - FRAME_BYTES, settings.MAX_DATASET_BYTES, "A dataset")
    quota.require(owner.pk, size)
    store.require_room(3 * size)  # the body, the file within it, and the stored copy


class Unnamed(FileUploadHandler):
    """Django's own writes to the system's temporary folder, which is often held in memory."""

    def new_file(self, *args: Any, **kwargs: Any) -> None:
        super().new_file(*args, **kwargs)
        self.file = store.unnamed()

    def receive_data_chunk(self, raw_data: bytes, start: int) -> None:
        self.file.write(raw_data)

    def file_complete(self, file_size: int) -> UploadedFile:
        self.file.seek(0)
        return UploadedFile(self.file, self.file_name, size=file_size)


def receive(request: Any, user: User) -> Dataset:
    try:
        if spool := getattr(request, "scope", {}).get("spool"):
            spool.seek(0)
            with spool, store.refusing_when_full():
                fields, sent = MultiPartParser(request.META, spool, [Unnamed()]).parse()
        else:
            fields, sent = request.POST, request.FILES
    except MultiPartParserError as error:
        raise Refusal(f"The form cannot be read: {error}") from None
    if not (file := sent.get("file")):
        raise Refusal("Send the file as a multipart form, in the field `file`.")
    with file:
        if fields.get("purpose") != "fine-tune":
            raise Refusal("The hub takes files only for the purpose `fine-tune`.")
        store.require_within(file.size, settings.MAX_DATASET_BYTES, "A dataset")
        quota.require(user.pk, file.size)
        source = store.save(user.pk, file.name, file.chunks(store.CHUNK_BYTES))
    return tunings.files_of(user).get(pk=lifecycle.bring(user, source.pk, "", Mapping(), False, {}).pk)


def of_file(dataset: Dataset) -> Json:
    statuses: dict[str, str] = {dataset.State.IMPORTING: "uploaded", dataset.State.READY: "processed"}
    return {
        "id": f"file-{dataset.pk}",
        "object": "file",
        "bytes": dataset.source and dataset.source.size,
        "created_at": int(dataset.created_at.timestamp()),
        "filename": dataset.name,
        "purpose": "fine-tune",
        "status": statuses.get(dataset.state, "error"),
        "status_details": dataset.reason or None,
    }


@owners("GET", "POST")
def files(request: HttpRequest, user: User) -> Json:
    if request.method == "POST":
        return of_file(receive(request, user))
    own = tunings.files_of(user)
    return listed(
        request,
        own if request.GET.get("purpose", "fine-tune") == "fine-tune" else own.none(),
        "file",
        of_file,
        10_000,
    )


@owners("GET", "DELETE")
def one_file(request: HttpRequest, user: User, name: str) -> Json:
    dataset = tunings.file_named(user, name)
    if request.method == "GET":
        return of_file(dataset)
    lifecycle.delete(dataset)
    return {"id": name, "object": "file", "deleted": True}


@owners("GET")
def content(request: HttpRequest, user: User, name: str) -> HttpResponseBase:
    dataset = tunings.file_named(user, name)
    assert dataset.source
    return downloads.respond(request, dataset.source, dataset.name)


def of_job(tuning: Tuning) -> Json:
    asked, round = tunings.Asked(**tuning.asked), tunings.round_of(tuning)
    chosen = {name: value or "auto" for name, value in asked.chosen}
    chosen |= {"batch_size": round.options.batch_size} if round else {}
    plain = {name: value for name, value in chosen.items() if name != "beta"}
    status = "validating_files" if tuning.waits else "failed" if tuning.error else "cancelled"
    found: Json = {
        "id": str(tuning),
        "object": "fine_tuning.job",
        "created_at": int(tuning.created_at.timestamp()),
        "organization_id": tuning.owner.username,
        "result_files": [],
        "seed": asked.seed or 0,
        "status": status,
        "error": {"code": "invalid_training_file", "message": tuning.error, "param": None}
        if tuning.error
        else None,
        "hyperparameters": plain,
        "method": {
            "type": asked.method.type,
            asked.method.type: {"hyperparameters": chosen if asked.method.type == "dpo" else plain},
        },
        **dict.fromkeys(("fine_tuned_model", "finished_at", "trained_tokens", "estimated_finish")),
        **asked.model_dump(include={"model", "training_file", "validation_file", "metadata"}),
    }
    return found | (of_round(round, tuning.owner) if round else {})


def of_round(round: Round, user: User) -> Json:
    """One that has stopped counts as failed, until it is resumed on the hub."""
    status, step = round.status, round.job.latest.step
    found: Json = {"status": STATUS.get(State(status.state), "failed")}
    if found["status"] == "failed":
        found["error"] = {"code": status.cause or "failed", "message": status.reason, "param": None}
    if not status.unfinished:
        ended = max((job.ended_at for job in round.jobs if job.ended_at), default=round.created_at)
        found["finished_at"] = int(ended.timestamp())
    elif step and status.seconds_left is not None:
        found["estimated_finish"] = int(step.at + status.seconds_left)
    if status.state == State.DONE:
        found["fine_tuned_model"] = names.ChatModel(round).name(user)
        preview = round.job.events.filter(kind="preview").last()
        if preview and step and step.epoch:
            found["trained_tokens"] = int(preview.data["tokens"] * step.epoch)
    return found


@owners("GET", "POST")
def jobs(request: HttpRequest, user: User) -> Json:
    if request.method == "POST":
        fields = {name: value for name, value in requests.document(request.body).items() if value is not None}
        return of_job(tunings.create(user, requests.parse(tunings.Asked, fields)))
    own = Tuning.objects.filter(owner=user).select_related("owner")
    wanted = {name[9:-1]: value for name, value in request.GET.items() if name.startswith("metadata[")}
    if wanted:
        fitting = [each.pk for each in own if wanted.items() <= (each.asked["metadata"] or {}).items()]
        own = own.filter(pk__in=fitting)
    return listed(request, own, "ftjob", of_job)


@owners("GET")
def one_job(request: HttpRequest, user: User, name: str) -> Json:
    return of_job(tunings.named(user, name))


@owners("POST")
def cancel(request: HttpRequest, user: User, name: str) -> Json:
    return of_job(tunings.cancel(tunings.named(user, name)))


def of_event(event: Event) -> Json:
    """The round's log. A step's line also has its figures."""
    figures = {"step": event.step, "total_steps": event.data.get("steps"), "train_loss": event.value}
    return {
        "id": f"ftevent-{event.pk}",
        "object": "fine_tuning.job.event",
        "created_at": int(event.at.timestamp()),
        "level": "info",
        "message": event.text,
        "type": "metrics" if event.kind == "step" else "message",
        "data": figures if event.kind == "step" else {},
    }


@owners("GET")
def events(request: HttpRequest, user: User, name: str) -> Json:
    round = tunings.round_of(tunings.named(user, name))
    return listed(
        request,
        Event.objects.filter(job__in=round.jobs if round else []).exclude(text=""),
        "ftevent",
        of_event,
    )
