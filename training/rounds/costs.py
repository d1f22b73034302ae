"""What a round has cost, what it is heading for, and what its cap leaves for each of its jobs."""

from machines.launchers.costs import beyond_attempts
from machines.models import Attempt, Job


def so_far(jobs: list[Job]) -> float | None:
    """`jobs` are a round's, its training first. A machine launched for it costs while it starts, too."""
    costs = [cost for job in jobs if (cost := job.cost()) is not None]
    if jobs[0].needs.get("launch") and (idle := beyond_attempts(jobs[0].pk)):
        costs.append(idle)
    return sum(costs) if costs else None


def heading_for(jobs: list[Job]) -> float | None:
    """By the end of training, at the present pace and price."""
    train = jobs[0]
    live = next((each for each in train.attempts.all() if each.state == Attempt.State.LIVE), None)
    seconds = train.latest.get("step", {}).get("seconds_left")
    if not live or live.price is None or seconds is None:
        return None
    return (so_far(jobs) or 0) + live.price * seconds / 3600


def share_cap(cap: float, jobs: list[Job], among: list[Job]) -> None:
    """Jobs may run side by side, so each gets an equal part of what is left."""
    left = max(cap - (so_far(jobs) or 0), 0)
    for job in among:
        Job.objects.filter(pk=job.pk).update(cost_allowed=(job.cost() or 0) + left / len(among))
