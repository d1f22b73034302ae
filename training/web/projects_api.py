from typing import Any

from django.db.models import QuerySet
from django.http import HttpResponseBase
from ninja import Field, Router, Schema
from ninja.pagination import LimitOffsetPagination, paginate

from machines.files import downloads
from nodeagent.protocol.calls import Call
from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.exporting import Quant
from nodeagent.protocol.scorers import Said
from training import projects, promotions, trials
from training.exams import evidence, holdout, sittings, versions
from training.exports import artifacts
from training.models import Exam, Project, Promotion, Sitting, Trial
from training.models.members import changes
from training.options import Judging, NewTrial
from training.web.rounds_api import Decision
from training.web.schemas import ExamOut, ProjectOut, PromotionOut, SittingOut, TrialOut
from webapp.accounts.auth import SignedIn

router = Router(tags=["projects"])


class ShortRound(Schema):
    steps: int = Field(ge=1, le=100_000)


class AnswerOut(Schema):
    row: int
    id: str | int | None = Field(description="What its source file called it.")
    line: int | None = Field(description="In that file.")
    rejected: str | None = Field(description="The worse answer, in an exam of preferences.")
    prompt: str
    references: list[str]
    answer: str
    reasoning: str  # its beginning
    calls: list[Call]
    stopped: bool
    confidence: float | None = Field(description="The probability that the model gave to its answer.")
    mark: float | None
    reason: str  # a judge's, for the mark


def scored(page: list[Project]) -> list[Project]:
    for project, sitting in zip(page, sittings.of_each_live(page), strict=True):
        project.live_sitting = sitting
    return page


class ScoredPages(LimitOffsetPagination):
    def paginate_queryset(self, *args: Any, **kwargs: Any) -> Any:
        page = super().paginate_queryset(*args, **kwargs)
        return page | {"items": scored(list(page["items"]))}


def find(request: SignedIn, owner: str, name: str, **needs: bool) -> Project:
    """Any request but a GET takes an editor."""
    project = projects.find(request.auth, f"{owner}/{name}")
    project.access(request.auth).require(edits=changes(request), **needs)
    return project


@router.get("projects", response=list[ProjectOut])
@paginate(ScoredPages)
def list_projects(request: SignedIn) -> QuerySet[Project]:
    visible = Project.objects.visible_to(request.auth)
    return visible.select_related(
        "owner", "exam", "preference_exam", "live__round__adapter", "live__round__job"
    ).prefetch_related("promotions__by", "guards")


@router.get("projects/{owner}/{name}", response=ProjectOut)
def show_project(request: SignedIn, owner: str, name: str) -> Project:
    return scored([find(request, owner, name)])[0]


@router.get("projects/{owner}/{name}/live", url_name="download-live")
def download_live(
    request: SignedIn, owner: str, name: str, kind: str = "peft", quant: Quant | None = None
) -> HttpResponseBase:
    """The live adapter, whichever that is."""
    if not (round := sittings.live_round(find(request, owner, name))):
        raise Refusal(f"{name} has no live adapter.", 404)
    return downloads.respond(request, *artifacts.file_of(round, kind, quant or ""))


@router.post("projects/{owner}/{name}/refresh-exam", response=ExamOut)
def refresh_exam(request: SignedIn, owner: str, name: str) -> Exam:
    return holdout.refresh(find(request, owner, name))


@router.post("projects/{owner}/{name}/scorer", response=ExamOut)
def change_scorer(
    request: SignedIn, owner: str, name: str, scorer: str, judging: Judging | None = None
) -> Exam:
    given = judging or Judging()
    return versions.change_scorer(request.auth, find(request, owner, name), scorer, given.judge, given.rubric)


@router.post("projects/{owner}/{name}/rollback", response=PromotionOut)
def roll_back(request: SignedIn, owner: str, name: str, decision: Decision | None = None) -> Promotion:
    decision = decision or Decision()
    return promotions.rollback(request.auth, find(request, owner, name), decision.reason, decision.live)


@router.post("trials", response=TrialOut)
def create_trial(request: SignedIn, new: NewTrial) -> Trial:
    return show_trial(request, trials.create(request.auth, new).pk)


@router.get("trials/{int:pk}", response=TrialOut)
def show_trial(request: SignedIn, pk: int) -> Trial:
    return Trial.objects.with_entries().reach(request, pk)


@router.post("trials/{int:pk}/train", response=TrialOut)
def train_trial(request: SignedIn, pk: int, short: ShortRound) -> Trial:
    trials.train(show_trial(request, pk), short.steps, request.auth)
    return show_trial(request, pk)


@router.post("trials/{int:pk}/cancel", response=TrialOut)
def cancel_trial(request: SignedIn, pk: int) -> Trial:
    trials.cancel(show_trial(request, pk))
    return show_trial(request, pk)


@router.get("sittings/{int:pk}", response=SittingOut)
def show_sitting(request: SignedIn, pk: int) -> Sitting:
    return Sitting.objects.reach(request, pk)


@router.get("sittings/{int:pk}/answers", response=list[AnswerOut])
def list_answers(request: SignedIn, pk: int, doubtful: bool = False) -> list[AnswerOut]:
    """With `doubtful`, the rows whose label the model disagrees with, the surest first."""
    lines = evidence.lines(show_sitting(request, pk))
    return [
        AnswerOut(
            row=line.number,
            id=line.row.get("id"),
            line=line.row.get("line"),
            rejected=line.rejected or None,
            prompt=line.prompt,
            references=line.references,
            answer=answer.text,
            reasoning=answer.reasoning,
            calls=Said.of(answer).calls,
            stopped=answer.stopped,
            confidence=answer.confidence,
            mark=mark,
            reason=reason,
        )
        for line in (evidence.doubtful(lines) if doubtful else lines)
        for _, answer, mark, reason in line.cells
    ]
