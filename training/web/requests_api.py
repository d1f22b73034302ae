"""The requests that a project has kept, and the feedback on them."""

from datetime import datetime
from typing import Annotated, Any

from django.db.models import QuerySet
from ninja import Field, Query, Router, Schema
from pydantic import ConfigDict

from nodeagent.protocol.errors import Refusal
from training.models import Dataset, KeptRequest, Project
from training.options import Feedback, Name
from training.requests import datasets, feedback, finding, keeping
from training.web.datasets_api import DatasetOut
from training.web.projects_api import find
from webapp.accounts.auth import SignedIn

router = Router(tags=["requests"])
Id = Field(ge=1, lt=2**63)


class RequestOut(Schema):
    id: int
    completion: str = Field(validation_alias="uid")
    at: datetime
    question: dict[str, Any] = Field(description="`messages`, and any `tools`.")
    prompt: str
    by_teacher: bool = Field(description="The app got the teacher's answer, and not the adapter's.")
    teacher: str
    teacher_turn: dict[str, Any] | None
    round: int | None
    adapter_turn: dict[str, Any] | None
    confidence: float | None
    agrees: bool | None
    drawn: bool = Field(description="At random, so it may enter an exam.")
    has_secret: bool
    feedback: str = Field(description="Empty, `waiting` for someone to accept an app's, or `accepted`.")
    good: bool | None
    corrected_turn: dict[str, Any] | None


class RequestsOut(Schema):
    items: list[RequestOut]
    older: int | None = Field(description="A search has not read those before this. Give it as `before`.")


class Listing(Schema):
    show: str = Field("review", description=f"One of {', '.join(finding.FILTERS)}.")
    search: str = Field("", max_length=200)
    before: int | None = Field(None, ge=1, lt=2**63)
    limit: int = Field(50, ge=1, le=500)
    offset: int = Field(0, ge=0, le=10**7)


class Chosen(Schema):
    model_config = ConfigDict(extra="forbid")

    ids: list[Annotated[int, Id]] = Field([], max_length=10_000)
    show: Name = Field("", description="In place of `ids`: every request under this filter.")

    def among(self, project: Project) -> QuerySet[KeptRequest]:
        if bool(self.ids) == bool(self.show):
            raise Refusal("Name some requests, or else a filter such as `all`.")
        return finding.filtered(project, self.show) if self.show else project.requests.filter(pk__in=self.ids)


class DeletedOut(Schema):
    deleted: int
    datasets: list[int] = Field(description="Those that still hold some of them.")


@router.get("projects/{owner}/{name}/requests", response=RequestsOut)
def list_requests(
    request: SignedIn,
    owner: str,
    name: str,
    asked: Query[Listing],
) -> dict[str, Any]:
    found = finding.find(find(request, owner, name, requests=True), asked.show, asked.search, asked.before)
    return {"items": list(found.rows[asked.offset : asked.offset + asked.limit]), "older": found.older}


@router.post("projects/{owner}/{name}/requests/delete", response=DeletedOut)
def delete_requests(request: SignedIn, owner: str, name: str, chosen: Chosen) -> dict[str, Any]:
    count, holding = keeping.delete(
        project := find(request, owner, name, requests=True), chosen.among(project)
    )
    return {"deleted": count, "datasets": [each.pk for each in holding]}


@router.post("projects/{owner}/{name}/requests/accept")
def accept_feedback(request: SignedIn, owner: str, name: str, chosen: Chosen) -> dict[str, int]:
    return {"count": feedback.accept(chosen.among(find(request, owner, name, requests=True)), request.auth)}


@router.post("projects/{owner}/{name}/requests/reject")
def reject_feedback(request: SignedIn, owner: str, name: str, chosen: Chosen) -> dict[str, int]:
    return {"count": feedback.reject(chosen.among(find(request, owner, name, requests=True)))}


@router.post("projects/{owner}/{name}/requests/dataset", response=DatasetOut)
def make_dataset(request: SignedIn, owner: str, name: str) -> Dataset:
    """Then `GET` it until its `state` is no longer `importing`."""
    return Dataset.objects.get(pk=datasets.begin(find(request, owner, name, requests=True)).pk)


@router.post("requests/{int:pk}/feedback", response=RequestOut)
def give_feedback(request: SignedIn, pk: int, given: Feedback) -> KeptRequest:
    return feedback.give(KeptRequest.objects.reach(request, pk), given, request.auth)
