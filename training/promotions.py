"""Moves a project's live adapter: an owner asks, and staff promote or roll back."""

from django.db import transaction
from django.utils import timezone

from machines import wake
from machines.files import store
from nodeagent.protocol.errors import Refusal
from training.exams import evidence, sittings
from training.exports import making
from training.models import Project, Promotion, Round, Serving
from training.scoring.gate import Verdict
from webapp.accounts.models import User


def request(round: Round, note: str = "") -> Verdict:
    """Puts the round in the staff's queue, and has any missing sitting made meanwhile."""
    with transaction.atomic():
        require_candidate(round := Round.objects.locked(round))
        Round.objects.filter(pk=round.pk).update(requested_at=timezone.now(), request_note=note)
        wake.owner(round.project.owner_id)
    return evidence.verdict_now(round, queue=True)


def withdraw(round: Round) -> None:
    Round.objects.filter(pk=round.pk).update(requested_at=None, request_note="")
    wake.owner(round.project.owner_id)
    wake.job(round.job_id)


@transaction.atomic
def decline(user: User, round: Round, reason: str = "") -> None:
    require_staff(user, "decline")
    if not (round := Round.objects.locked(round)).requested_at:
        raise Refusal(f"Nobody is asking for the promotion of {round} any longer.", 409)
    round.declines.create(by=user, reason=reason.strip())
    withdraw(round)


def promote(
    user: User,
    round: Round,
    reason: str = "",
    override: bool = False,
    seen: int | None = None,
    fingerprint: str = "",
) -> Promotion:
    """`seen` is the id of the round that was live when the person looked, or zero for none, and
    `fingerprint` that of the verdict which they saw."""
    require_staff(user, "promote. Ask for promotion instead")
    require_candidate(round)
    require_unchanged(round.project, seen)
    if override and not reason.strip():
        raise Refusal("Overriding the gate needs a written reason.", field="reason")
    if not (round.adapter and store.is_whole(round.adapter)):
        raise Refusal(f"The hub's copy of the adapter of {round} is damaged.", 409)
    exams = [round.present_exam, *round.present_guards]
    verdict = evidence.verdict_now(round, queue=not fingerprint)
    if fingerprint not in ("", verdict.fingerprint):
        raise Refusal("The evidence has changed since you looked. Look at it again.", 409)
    if not verdict.passed and not override:
        later = " Try again when that has ended." if verdict.pending else ""
        raise Refusal(f"The gate refuses {round} ({verdict.verdict}). {verdict.objections}{later}", 409)
    with transaction.atomic():
        project = (locked := Round.objects.locked(round)).project
        require_unchanged(project, live_id(round.project))
        if [locked.present_exam, *locked.present_guards] != exams:
            raise Refusal("The exam has changed meanwhile. Look at the evidence again.", 409)
        promotion = Promotion.objects.create(
            project=project,
            round=round,
            below=project.live,
            by=user,
            reason=reason.strip(),
            overridden=not verdict.passed,
            evidence=verdict.model_dump(),
        )
        withdraw(round)
        _go_live(project, promotion)
    making.offer(round, making.DEFAULT_QUANT)
    return promotion


@transaction.atomic
def rollback(user: User, project: Project, reason: str = "", seen: int | None = None) -> Promotion:
    """Each rollback undoes one more promotion, until nothing is live."""
    require_staff(user, "roll back")
    project = Project.objects.select_for_update(no_key=True).get(pk=project.pk)
    require_unchanged(project, seen)
    if not project.live:
        raise Refusal(f"{project.name} has no live adapter to roll back.", 409)
    earlier = project.live.below
    record = Promotion.objects.create(
        project=project,
        round=earlier.round if earlier else None,
        rollback=True,
        by=user,
        reason=reason.strip(),
    )
    _go_live(project, earlier)
    return record


def live_id(project: Project) -> int:
    return (project.live.round_id or 0) if project.live else 0


def require_staff(user: User, what: str) -> None:
    if not user.is_staff:
        raise Refusal(f"Only staff can {what}.", 403)


def require_candidate(round: Round) -> None:
    if not (round.adapter and round.has_finished_adapter):
        raise Refusal(f"Round {round.pk} has not finished training, so it cannot be promoted.", 409)
    if live_id(round.project) == round.pk:
        raise Refusal(f"Round {round.pk} is live already.", 409)
    if not round.adapter.is_there:
        raise Refusal(f"The adapter of {round} is missing from the hub's storage.", 409)


def require_unchanged(project: Project, seen: int | None) -> None:
    if seen not in (None, live_id(project)):
        raise Refusal("The live adapter has changed since you looked. Look at the evidence again.", 409)


def _go_live(project: Project, promotion: Promotion | None) -> None:
    project.live = promotion
    project.save(update_fields=["live"])
    Serving.objects.filter(project=project).update(look_at=timezone.now())
    sittings.have_live_sit(project)
    wake.owner(project.owner_id)
