from django.db.models import QuerySet
from django.http import HttpResponseBase
from ninja import Field, Query, Router, Schema
from ninja.pagination import paginate

from machines.files import downloads
from training import projects, promotions
from training.exams import evidence
from training.models import Promotion, Round
from training.options import Hours, Money, Name, Naming, NewRound, Text
from training.rounds import chart, comparing, configs, control, creating, log
from training.scoring.gate import Verdict
from training.web.schemas import PromotionOut, RoundOut
from webapp.accounts.auth import SignedIn

router = Router(tags=["rounds"])


class Widening(Schema):
    allow_cpu: bool = False
    anywhere: bool = Field(default=False, description="No longer wait for the machine that the round named.")


class Resumption(Widening):
    hours: Hours | None = None
    max_cost: Money | None = None
    launch: Name = Field(default="", description="Launch this from now on, such as `modal:A10`.")


class Decision(Schema):
    reason: Text = Field(default="", max_length=10_000)
    live: int | None = Field(
        default=None, description="The round that you saw live, or 0. Refused if it has changed."
    )


class Promoting(Decision):
    override: bool = False
    fingerprint: Name = Field(
        default="", description="Of the verdict that you saw. Refused if it has changed."
    )


def find(request: SignedIn, pk: int) -> Round:
    return Round.objects.with_status().reach(request, pk)


@router.post("rounds", response=RoundOut)
def create_round(request: SignedIn, new: NewRound) -> Round:
    return find(request, creating.create(request.auth, new).pk)


@router.get("rounds", response=list[RoundOut])
@paginate
def list_rounds(request: SignedIn, project: str = "") -> QuerySet[Round]:
    rounds = Round.objects.visible_to(request.auth).with_status()
    return rounds.filter(project=projects.find(request.auth, project)) if project else rounds


@router.get("rounds/compare", response=comparing.Comparison)
def compare_rounds(request: SignedIn, ids: Query[list[int]]) -> comparing.Comparison:
    return comparing.of(comparing.find(request.auth, ids))


@router.patch("rounds/{int:pk}", response=RoundOut)
def name_round(request: SignedIn, pk: int, naming: Naming) -> Round:
    control.describe(find(request, pk), naming)
    return find(request, pk)


@router.get("rounds/{int:pk}/config")
def round_config(request: SignedIn, pk: int) -> dict[str, str]:
    """`toml` is what `POST rounds` takes as `config`."""
    return {"toml": configs.write(find(request, pk))}


@router.get("rounds/{int:pk}", response=RoundOut)
def show_round(request: SignedIn, pk: int) -> Round:
    return find(request, pk)


@router.delete("rounds/{int:pk}")
def remove_round(request: SignedIn, pk: int) -> None:
    control.remove(find(request, pk))


@router.post("rounds/{int:pk}/stop", response=RoundOut)
def stop_round(request: SignedIn, pk: int) -> Round:
    control.stop(find(request, pk))
    return find(request, pk)


@router.post("rounds/{int:pk}/cancel", response=RoundOut)
def cancel_round(request: SignedIn, pk: int) -> Round:
    control.cancel(find(request, pk))
    return find(request, pk)


@router.post("rounds/{int:pk}/resume", response=RoundOut)
def resume_round(request: SignedIn, pk: int, limits: Resumption | None = None) -> Round:
    control.resume(find(request, pk), **(limits or Resumption()).model_dump())
    return find(request, pk)


@router.post("rounds/{int:pk}/widen", response=RoundOut)
def widen_round(request: SignedIn, pk: int, widening: Widening) -> Round:
    """Lets a round that waits go to a CPU, or to another machine."""
    control.widen(find(request, pk), **widening.model_dump())
    return find(request, pk)


@router.post("rounds/{int:pk}/examine", response=RoundOut)
def examine_round(request: SignedIn, pk: int) -> Round:
    """Has the partial adapter of a stopped round sit the exam."""
    control.examine(find(request, pk))
    return find(request, pk)


@router.get("rounds/{int:pk}/log", response=log.Page, url_name="round-log")
def round_log(
    request: SignedIn, pk: int, after: str | None = None, before: str = "", search: Text = ""
) -> log.Page:
    """With `after`, the lines that follow that cursor (empty for the start). Else the newest."""
    jobs = find(request, pk).jobs
    if after is not None:
        return log.after(jobs, log.parse(after))
    return log.before(jobs, log.parse(before) or log.end(jobs), search)


@router.get("rounds/{int:pk}/log.txt", url_name="round-log-text")
def round_log_text(request: SignedIn, pk: int) -> HttpResponseBase:
    return downloads.stream(
        log.as_text(find(request, pk).jobs), f"round-{pk}.log", "text/plain; charset=utf-8"
    )


@router.get("rounds/{int:pk}/chart", response=chart.Chart, url_name="round-chart")
def round_chart(request: SignedIn, pk: int) -> chart.Chart:
    return chart.of(find(request, pk))


@router.get("rounds/{int:pk}/gate", response=Verdict)
def show_gate(request: SignedIn, pk: int) -> Verdict:
    """Against what is live now, from the sittings that exist."""
    return evidence.verdict_now(find(request, pk))


@router.post("rounds/{int:pk}/gate", response=Verdict)
def run_gate(request: SignedIn, pk: int) -> Verdict:
    """The same, after queueing any sitting that is missing."""
    return evidence.verdict_now(find(request, pk), queue=True)


@router.post("rounds/{int:pk}/request", response=Verdict)
def request_promotion(request: SignedIn, pk: int, decision: Decision | None = None) -> Verdict:
    return promotions.request(find(request, pk), decision.reason if decision else "")


@router.post("rounds/{int:pk}/promote", response=PromotionOut)
def promote_round(request: SignedIn, pk: int, decision: Promoting | None = None) -> Promotion:
    decision = decision or Promoting()
    return promotions.promote(
        request.auth,
        find(request, pk),
        decision.reason,
        decision.override,
        decision.live,
        decision.fingerprint,
    )
