"""An owner who has one of everything. All their names hold PRIVATE, and all their free text is markup."""

import csv
import io
from collections import Counter
from contextlib import closing

from django.utils import timezone

from machines.fleet import joining
from machines.launchers import credentials
from machines.models import Launch
from nodeagent.protocol.events import Log
from tests.support.chat_service import ChatService
from tests.support.people import COLOURS, STUDENT
from tests.support.stand_in import StandIn, gpu, right
from tests.support.teaching import add_endpoint, label
from training.chat import recording, traffic
from training.datasets import editing
from training.exports import making
from training.models import Dataset, Tuning
from training.models.notifications import Destination
from training.options import Feedback
from training.requests import feedback
from training.requests.keeping import Served
from webapp.accounts import invitations
from webapp.accounts.models import ApiToken, Invitation

PRIVATE = "hushed"
TAG = "<rh-live"  # a page that holds this has let text become markup
MARKUP = f"""{PRIVATE}"'><rh-live a=b></textarea>{{{{ 7 }}}}$(id)"""
SECRET = "as-never-shown"
PROJECT, MACHINE, ENDPOINT = f"{PRIVATE}-project", f"{PRIVATE}-box", f"{PRIVATE}-endpoint"


def table(header=("prompt", "completion"), rows=200, start=0):
    writer = csv.writer(text := io.StringIO())
    writer.writerow(header)
    writer.writerows((f"item {n} {MARKUP}", f"{COLOURS[n % 4]} {MARKUP}") for n in range(start, start + rows))
    return text.getvalue().encode()


def mostly_right(row):
    return f"no {MARKUP}" if "1 " in row["messages"][-1]["content"] else right(row)


def ended_launch(user):
    credentials.store(user.pk, "modal", {"token_id": "ak-1", "token_secret": SECRET})
    times = dict.fromkeys(("look_at", "ended_at"), timezone.now())
    said = {"name": f"{PRIVATE}-launch", "state": "refused", "reason": MARKUP, "news": MARKUP}
    code = joining.mint(user)[0]
    return Launch.objects.create(
        owner=user, machine_type="modal:T4", code=code, seconds_allowed=60, **times, **said
    )


def sampled(owner):
    """A labelling that has answered its sample. Its service is gone afterwards."""
    with closing(ChatService(lambda _: MARKUP)) as service:
        add_endpoint(owner, service, ENDPOINT, model=MARKUP, key=SECRET)
        prompts = "\n".join(f"item {n} {MARKUP}" for n in range(12)).encode()
        return label(
            owner, prompts, f"endpoint:{ENDPOINT}", f"{MARKUP}.txt", instruction=MARKUP, preview=True
        )["id"]


def kept_request(round):
    """Both models have answered it, and an app has corrected it."""
    tools = [{"type": "function", "function": {"name": MARKUP}}]
    body = {"messages": [{"role": role, "content": MARKUP} for role in ("system", "user")], "tools": tools}
    teacher = {"by_teacher": True, "teacher": MARKUP, "teacher_said": {"content": MARKUP}}
    adapter = {"round": round.pk, "adapter_said": {"content": f"no {MARKUP}"}, "confidence": 0.5}
    counts = traffic.of_request(0.1, 200) + Counter(teacher=1, spent=10**9)
    for uid in ("first", "second"):
        served = Served(body, timezone.now(), uid=uid, drawn=True, **teacher, **adapter)
        recording.store(
            round.project_id, [recording.Record(round.project_id, served.at, counts, served, True, True)]
        )
    return feedback.give(round.project.requests.last(), Feedback(correction=MARKUP), None)


def fill(owner, staff):
    """Returns the ids of their things, by the word for each in an address, and the busy machine."""
    box = StandIn(owner, MACHINE, gpus=[gpu().model_copy(update={"name": MARKUP})])
    box.beat(log=[MARKUP])
    sample = sampled(owner)
    data = owner.dataset(table(), f"{MARKUP}.csv")["id"]
    unmapped = owner.dataset(table((f"a {MARKUP}", f"b {MARKUP}"), rows=5))["id"]

    def train(**options):
        return owner.train(PROJECT, datasets=[data], system=MARKUP, **options)

    owner.api(
        "PUT",
        f"projects/owner/{PROJECT}/guards/old",
        {"dataset": owner.dataset(table(rows=40, start=900))["id"]},
    )
    done = train(name=MARKUP, notes=MARKUP)
    trial = owner.api("POST", "trials", {"project": PROJECT, "students": [STUDENT]})["id"]
    box.work(adapter=mostly_right)
    done.refresh_from_db()
    owner.api("POST", f"rounds/{done.pk}/request", {"reason": MARKUP})
    staff.api("POST", f"rounds/{done.pk}/promote", {"reason": MARKUP})
    export = making.ensure(done, "q8_0")
    box.take()
    box.report("failed", detail=MARKUP)
    failed = train(search=2)
    box.take()
    box.finish_run(0.5)
    box.take()
    box.report("failed", detail=MARKUP)
    check = owner.api("POST", f"machines/{box.machine.pk}/check", {"student": STUDENT})["id"]
    box.take()
    box.finish_check("agrees", "differs", detail=MARKUP)
    running = train()
    box.take()
    box.steps(1, 20)
    box.send(Log(text=MARKUP))
    box.checkpoint(20)
    ApiToken.mint(owner.user, MARKUP)
    invitations.mint(staff.user, MARKUP)
    project = f"projects/owner/{PROJECT}"
    owner.api(
        "PUT",
        f"{project}/serving",
        {"machines": [MACHINE], "keep_days": 9, "teacher": f"endpoint:{ENDPOINT}"},
    )
    kept = kept_request(done)
    fixes = owner.dataset(table(("prompt", "answer"), rows=2).replace(b"red", b"grey"))["id"]
    edited = owner.api("POST", f"datasets/{data}/edit", {"fixes": fixes})["id"]
    editing.draft(owner.user, Dataset.objects.get(pk=data), 3, lambda _: None)
    done.publications.create(repository="acme/x", public=False, state="failed", reason=MARKUP)
    asked = {"model": STUDENT, "training_file": f"file-{data}", "metadata": {"a": MARKUP}}
    ids = {
        "edited": edited,
        "file": f"file-{data}",
        "job": str(Tuning.objects.create(owner=owner.user, asked=asked, waits=False, round=failed)),
        "requests": kept.pk,
        "app-tokens": owner.api("POST", f"{project}/tokens", {"name": MARKUP})["id"],
        "rounds": done.pk,
        "running": running.pk,
        "failed": failed.pk,
        "queued": train().pk,
        "projects": done.project_id,
        "datasets": data,
        "unmapped": unmapped,
        "sample": sample,
        "prompts": Dataset.objects.get(pk=sample).origin_id,
        "endpoint": ENDPOINT,
        "other": done.baseline_id,
        "trials": trial,
        "sittings": done.sitting_id,
        "baseline": done.baseline_id,
        "exports": export.pk,
        "machines": box.machine.pk,
        "checks": check,
        "join-codes": joining.mint(owner.user, name=f"{PRIVATE}-next")[0].pk,
        "uploads": owner.api("POST", "uploads", {"name": MARKUP, "size": 9})["id"],
        "tokens": owner.user.tokens.last().pk,
        "invitations": Invitation.objects.get().pk,
        "notifications": Destination.objects.create(owner=owner.user, name=MARKUP, service="slack://").pk,
        "launches": ended_launch(owner.user).pk,
        "files": running.job.files.first().file_id,
    }
    return ids, box
