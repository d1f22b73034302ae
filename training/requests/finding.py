"""Lists a project's requests. Each filter follows an index, and a search reads only so many at a time, so a
page takes no longer with a million than with a thousand."""

import json
from dataclasses import dataclass

from django.db.models import Q, QuerySet

from nodeagent.protocol.errors import Refusal
from training.models import KeptRequest, Project

Feedback = KeptRequest.Feedback
SEARCHED, MOST_FOUND = 50_000, 2000
BY_RANK = ("rank", "-pk")
# Each with its label, its condition and its order.
FILTERS: dict[str, tuple[str, Q, tuple[str, ...]]] = {
    "review": ("To review", Q(feedback=Feedback.NONE), BY_RANK),
    "disagreements": ("Disagreements", Q(feedback=Feedback.NONE, rank__lt=0), BY_RANK),
    "waiting": ("Apps' feedback", Q(feedback=Feedback.WAITING), BY_RANK),
    "accepted": ("Reviewed", Q(feedback=Feedback.ACCEPTED), BY_RANK),
    "secrets": ("Secrets", Q(has_secret=True), ("-pk",)),
    "all": ("Newest", Q(), ("-pk",)),
}


@dataclass(frozen=True)
class Found:
    rows: QuerySet[KeptRequest]
    older: int | None = None  # a search has read only those from this id on


def filtered(project: Project, show: str) -> QuerySet[KeptRequest]:
    if show not in FILTERS:
        raise Refusal(f"The filters are {', '.join(FILTERS)}.", field="show")
    return project.requests.filter(FILTERS[show][1]).order_by(*FILTERS[show][2])


def matching(text: str) -> Q:
    escaped = json.dumps(text, ensure_ascii=False)[1:-1]
    answers = (
        Q(**{f"{name}__icontains": escaped}) for name in ("teacher_answer", "adapter_answer", "correction")
    )
    return Q(Q(prompt__icontains=text), Q(uid=text), *answers, _connector=Q.OR)


def find(project: Project, show: str, text: str = "", before: int | None = None) -> Found:
    """A search gives the newest first."""
    rows = filtered(project, show)
    if not (text := text.strip()):
        return Found(rows)
    stretch = project.requests.filter(**{"pk__lt": before} if before else {}).order_by("-pk")
    oldest, *more = stretch.values_list("pk", flat=True)[SEARCHED - 1 : SEARCHED + 1] or [0]
    # The filter comes second, or the database would follow its index through all the project's rows.
    ids = list(stretch.filter(matching(text), pk__gte=oldest).values_list("pk", flat=True)[:MOST_FOUND])
    found = KeptRequest.objects.filter(FILTERS[show][1], pk__in=ids).order_by("-pk")
    return Found(found, ids[-1] if len(ids) == MOST_FOUND else oldest if more else None)


def after(request: KeptRequest, show: str) -> KeptRequest | None:
    """The next under this filter."""
    rows = filtered(request.project, show)
    if FILTERS[show][2] != BY_RANK:
        return rows.filter(pk__lt=request.pk).first()
    return (
        rows.filter(rank=request.rank, pk__lt=request.pk).first()
        or rows.filter(rank__gt=request.rank).first()
    )
