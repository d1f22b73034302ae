"""Counts a project's requests by the minute and by the hour, and reads the counts back.

| count | of |
|---|---|
| `requests`, `errors`, `refused` | all, those with 5xx, and those with 4xx |
| `adapter`, `teacher`, `unsure` | who answered; the last are among the first |
| `compared`, `agreed` | those drawn at random that both answered |
| `checked`, `wrong` | the random checks of the route `sure` |
| `spent`, `saved` | money, in parts of `MONEY` |
| `unkept` | those that the quota or the disk had no room for |
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from itertools import dropwhile

from training.models import Traffic
from training.models.serving import HOUR, MINUTE

Counts = Counter[str]
MINUTES_KEPT = timedelta(days=1)
STEP = 1.2  # between two bins of latency, so a percentile is within a tenth
BIN = "ms:"
MONEY = 10**9


def money(amount: float) -> int:
    return round(amount * MONEY)


def of_request(seconds: float, status: int) -> Counts:
    """A request that was refused or failed has no latency."""
    if status >= 400:
        return Counter({"requests": 1, "errors" if status >= 500 else "refused": 1})
    return Counter({"requests": 1, f"{BIN}{round(math.log(max(1000 * seconds, 1), STEP))}": 1})


def floor(at: datetime, span: int) -> datetime:
    return datetime.fromtimestamp(at.timestamp() // span * span, UTC)


def add(project_id: int, counted: Iterable[tuple[datetime, Counts]]) -> None:
    """The caller holds the project's lock."""
    sums: dict[tuple[int, datetime], Counts] = defaultdict(Counter)
    for at, counts in counted:
        for span in (MINUTE, HOUR):
            sums[span, floor(at, span)].update(counts)
    for (span, start), counts in sums.items():
        row = Traffic.objects.get_or_create(project_id=project_id, span=span, start=start)[0]
        counts.update(row.counts)
        row.counts = dict(counts)
        row.save(update_fields=["counts"])


def prune(project_id: int, now: datetime) -> None:
    Traffic.objects.filter(project=project_id, span=MINUTE, start__lt=now - MINUTES_KEPT).delete()


def series(project_id: int, span: int, points: int, now: datetime) -> list[tuple[datetime, Counts]]:
    """The last so many periods of `span` seconds, the empty ones too."""
    first = floor(now, span) - timedelta(seconds=span * (points - 1))
    found = {first + timedelta(seconds=span * n): Counter[str]() for n in range(points)}
    rows = Traffic.objects.filter(project=project_id, span=HOUR if span >= HOUR else MINUTE, start__gte=first)
    for start, counts in rows.values_list("start", "counts"):
        found.get(floor(start, span), Counter()).update(counts)
    return list(found.items())


def total(periods: Iterable[tuple[datetime, Counts]]) -> Counts:
    found = Counter[str]()
    for _, counts in periods:
        found.update(counts)
    return found


def milliseconds(counts: Counts, share: float) -> float | None:
    """The time within which that share of the answers was whole."""
    bins = sorted((int(name.removeprefix(BIN)), n) for name, n in counts.items() if name.startswith(BIN))
    left = share * sum(n for _, n in bins)
    for power, n in bins:
        if (left := left - n) <= 0:
            return round(STEP**power)
    return None


def summary(counts: Counts) -> dict[str, float | None]:
    times = {"median_ms": milliseconds(counts, 0.5), "p95_ms": milliseconds(counts, 0.95)}
    shares = {
        "adapter_share": share(counts["adapter"], counts["adapter"] + counts["teacher"]),
        "agreement": share(counts["agreed"], counts["compared"]),
        "checked_error": share(counts["wrong"], counts["checked"]),
    }
    amounts = {name: counts[name] / MONEY for name in ("spent", "saved")}
    plain = ("requests", "errors", "refused", "compared", "checked", "unkept")
    return {name: counts[name] for name in plain} | times | shares | amounts


def share(part: int, whole: int) -> float | None:
    return part / whole if whole else None


def history(project_id: int, now: datetime) -> list[tuple[datetime, Counts]]:
    """From its first request on, for a year at most, in periods that give up to a few hundred points."""
    hours = Traffic.objects.filter(project=project_id, span=HOUR).order_by("start")
    if not (first := hours.values_list("start", flat=True).first()):
        return []
    seconds = (now - first).total_seconds()
    span = MINUTE if seconds < 4 * HOUR else HOUR if seconds < 7 * 24 * HOUR else 24 * HOUR
    found = series(project_id, span, min(math.ceil(seconds / span) + 1, 366), now)
    return list(dropwhile(lambda period: not period[1], found))
