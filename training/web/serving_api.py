"""How a project is served, what its answers are held to, and its apps' tokens."""

from datetime import datetime
from typing import Any

from django.db.models import QuerySet
from django.utils import timezone
from ninja import Field, Router, Schema

from nodeagent.protocol.shapes import Shape
from training import projects, schedules
from training.chat import app_tokens, replicas, serving, thresholds, traffic
from training.exams import shaping
from training.models import AppToken, Project, Schedule
from training.models.serving import MINUTE
from training.options import Holding, NewAppToken, NewSchedule, NewServing
from training.web.projects_api import find
from webapp.accounts import address
from webapp.accounts.auth import SignedIn

router = Router(tags=["serving"])


class ReplicaOut(Schema):
    machine: str
    state: str = Field(description="`queued`, `running` while it loads, `ready`, `silent` or `failed`.")
    reason: str


class HourOut(Schema):
    requests: int
    errors: int = Field(description="Answered with 5xx.")
    refused: int = Field(description="Answered with 4xx.")
    median_ms: float | None
    p95_ms: float | None
    adapter_share: float | None = Field(description="Of the answers.")
    compared: int = Field(description="Drawn at random, and answered by both models.")
    agreement: float | None
    checked: int = Field(description="Random checks under the route `sure`.")
    checked_error: float | None
    spent: float
    saved: float = Field(description="An estimate of what the adapter's answers would have cost.")
    unkept: int = Field(description="For lack of room in the quota or on the disk.")


class ScheduleOut(Schema):
    cron: str
    min_rows: int
    options: dict[str, Any]
    next_at: datetime | None
    round_id: int | None = Field(description="That it waits for.")
    outcome: str = Field(description="What it last did, or why it did not run.")
    outcome_at: datetime | None


class ServingOut(Schema):
    project: str
    base_url: str
    on: bool
    live: int | None
    machines: list[str]
    gives_way: bool
    replicas: list[ReplicaOut]
    shape: Shape
    last_hour: HourOut
    teacher: str
    route: str
    standing: str = Field(description="Who answers now, and why.")
    max_error: float
    check_share: float
    threshold: float | None = Field(description="The confidence from which the adapter answers under `sure`.")
    daily_cap: float | None
    spent_today: float
    fallback: str
    keep_days: int
    masks: bool
    schedule: ScheduleOut | None


class AppTokenOut(Schema):
    id: int
    name: str
    per_minute: int
    created_at: datetime
    used_at: datetime | None


class MintedOut(AppTokenOut):
    token: str


def described(request: SignedIn, project: Project) -> dict[str, Any]:
    own = project.replicas.select_related("job")
    hour = traffic.total(traffic.series(project.pk, MINUTE, 60, timezone.now()))
    now = serving.of(project)
    return vars(now) | {
        "teacher": str(now.teacher or ""),
        "standing": thresholds.standing(now),
        "threshold": now.usable_threshold,
        "spent_today": now.spent_today,
        "schedule": Schedule.objects.filter(project=project).first(),
        "project": str(project),
        "base_url": f"{address.of(request)}/v1",
        "live": project.live and project.live.round_id,
        "replicas": [
            dict(zip(ReplicaOut.model_fields, replicas.standing(each), strict=True)) for each in own
        ],
        "shape": project.shape,
        "last_hour": traffic.summary(hour),
    }


@router.get("projects/{owner}/{name}/serving", response=ServingOut)
def show_serving(request: SignedIn, owner: str, name: str) -> dict[str, Any]:
    return described(request, find(request, owner, name))


@router.put("projects/{owner}/{name}/serving", response=ServingOut)
def change_serving(request: SignedIn, owner: str, name: str, new: NewServing) -> dict[str, Any]:
    """It makes the project, if that is new."""
    project = projects.find_or_new(request.auth, f"{owner}/{name}") if new.on else find(request, owner, name)
    project.access(request.auth).require(manages=True)
    return described(request, serving.change(project, new).project)


@router.put("projects/{owner}/{name}/schedule", response=ScheduleOut)
def change_schedule(request: SignedIn, owner: str, name: str, new: NewSchedule) -> Schedule:
    return schedules.change(find(request, owner, name, manages=True), new)


@router.put("projects/{owner}/{name}/shape", response=Shape)
def hold(request: SignedIn, owner: str, name: str, holding: Holding) -> Shape:
    return shaping.hold(find(request, owner, name, manages=True), holding)


@router.get("projects/{owner}/{name}/tokens", response=list[AppTokenOut])
def list_tokens(request: SignedIn, owner: str, name: str) -> QuerySet[AppToken]:
    return find(request, owner, name, manages=True).tokens.all()


@router.post("projects/{owner}/{name}/tokens", response=MintedOut)
def mint_token(request: SignedIn, owner: str, name: str, new: NewAppToken) -> dict[str, Any]:
    token, secret = app_tokens.mint(find(request, owner, name, manages=True), new)
    return vars(token) | {"token": secret}


@router.delete("app-tokens/{int:pk}")
def revoke_token(request: SignedIn, pk: int) -> None:
    AppToken.objects.find(request.auth, pk).delete()
