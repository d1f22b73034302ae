"""A project's exams, guards and members."""

from datetime import datetime

from django.db.models import QuerySet
from django.http import HttpResponseBase
from ninja import Field, Router, Schema

from machines.files import downloads
from training import members, projects
from training.datasets import lifecycle
from training.exams import guards, versions
from training.models import Exam, Member
from training.options import NewGuard, Sharing
from training.web.projects_api import find
from training.web.schemas import ExamOut
from webapp.accounts.auth import SignedIn

router = Router(tags=["projects"])


class VersionOut(ExamOut):
    kind: str = Field(description="`main`, `preferences` or `guard`.")
    present: bool = Field(description="It is the one of its kind or name that rounds sit now.")
    created_at: datetime

    @staticmethod
    def resolve_present(exam: Exam) -> bool:
        return exam in exam.project.present_exams


class MemberOut(Schema):
    user: str = Field(alias="user.username")
    role: str
    requests: bool


@router.get("projects/{owner}/{name}/exams", response=list[VersionOut])
def list_exams(request: SignedIn, owner: str, name: str) -> QuerySet[Exam]:
    return versions.versions_of(find(request, owner, name))


@router.get("projects/{owner}/{name}/exams/{int:version}/download", url_name="download-exam")
def download_exam(request: SignedIn, owner: str, name: str, version: int) -> HttpResponseBase:
    """As rows that make the same exam when they are uploaded, each with its source's id and line."""
    rows = list(versions.as_examples(versions.find(find(request, owner, name), version)))
    return downloads.stream(
        lifecycle.as_jsonl(rows, True), f"{name}-exam-{version}.jsonl", "application/jsonl"
    )


@router.post("projects/{owner}/{name}/exams/{int:version}/use", response=VersionOut)
def use_exam(request: SignedIn, owner: str, name: str, version: int) -> Exam:
    return versions.use(find(request, owner, name), version)


@router.put("projects/{owner}/{name}/guards/{guard}", response=VersionOut)
def put_guard(request: SignedIn, owner: str, name: str, guard: str, new: NewGuard) -> Exam:
    """It makes the project, if that is new."""
    project = projects.find_or_new(request.auth, f"{owner}/{name}")
    return guards.put(request.auth, project, guard, new.dataset, new.scorer)


@router.delete("projects/{owner}/{name}/guards/{guard}")
def remove_guard(request: SignedIn, owner: str, name: str, guard: str) -> None:
    guards.remove(find(request, owner, name), guard)


@router.get("projects/{owner}/{name}/members", response=list[MemberOut])
def list_members(request: SignedIn, owner: str, name: str) -> QuerySet[Member]:
    return find(request, owner, name).members.select_related("user")


@router.put("projects/{owner}/{name}/members", response=MemberOut | None)
def share(request: SignedIn, owner: str, name: str, sharing: Sharing) -> Member | None:
    """The role `none` removes one."""
    return members.share(request.auth, projects.find(request.auth, f"{owner}/{name}"), sharing)
