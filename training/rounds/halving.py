"""Successive halving: which rates a search tries, how far, which go on, and why one wins. It changes
nothing."""

import math
from operator import attrgetter

from training.models.searches import Contender, Run
from training.options import Options

WIDEST_GAP, REACH = 4, 16  # as factors: between neighbours, and from the round's own rate
LEAST_STEPS = 10
# As the engine has them. The hub cannot import it, and an estimate will do.
WARM_UP, OPEN_ENDED_WARM_UP = 0.05, 20
NO_VALIDATION = (
    "A search compares rates on validation rows, and this data has too few rows or groups to spare any. "
    "Add data, give the number of validation rows yourself, or train without a search."
)


def rates(own: float, count: int) -> list[float]:
    """The round's own, and then higher and lower ones in turn, the nearest first."""
    gap = min(WIDEST_GAP, REACH ** (1 / (count // 2)))
    powers = [(n + 1) // 2 * (1 if n % 2 else -1) for n in range(1, count)]
    return [own, *(float(f"{own * gap**power:.1e}") for power in powers)]


def first_pause(options: Options, rows: int) -> int:
    """Each later pause is twice as far, and the last is a third into the round. None is within the warm-up,
    where a rate that is too high has yet to show it."""
    assert options.search
    doublings = min(2, math.ceil(math.log2(options.search)) - 1)
    return max(LEAST_STEPS, math.ceil(options.steps(rows) / 3 / 2**doublings))


def affordable_pause(options: Options, rows: int, stage: list[Run]) -> int:
    """For a first stage that was cut off: where the furthest run stands, but past the warm-up."""
    warm_up = math.ceil(WARM_UP * options.steps(rows))
    warm_up = min(warm_up, OPEN_ENDED_WARM_UP) if options.early_stop else warm_up
    reached = (
        run.pause if run.validation_loss is not None else run.job.checkpoint_step or 0 for run in stage
    )
    return min(stage[0].pause, max(LEAST_STEPS, warm_up, *reached))


def going_on(stage: list[Run]) -> list[Run]:
    """The better half, the best first. None, if the search is over."""
    measured = [run for run in stage if run.validation_loss is not None]
    better = sorted(measured, key=attrgetter("validation_loss"))[: math.ceil(len(stage) / 2)]
    over = len(better) < 2 or all(run.at_end for run in better) or any(run.cut_off for run in stage)
    return [] if over else better


def winner(contenders: list[Contender], stage: list[Run]) -> tuple[Contender, str]:
    """With the reason. It has diverged only if all have. A leader that was cut off stays ahead, since
    nothing has been compared with it."""
    leader = next(each for each in contenders if each.lr == stage[0].lr)
    best = leader if stage[0].cut_off else min(contenders, key=lambda each: (each.merit, each != leader))
    said = [cut_short(stage), why(best, contenders), fates(best, contenders, stage)]
    return best, " ".join(filter(None, said))


def cut_short(stage: list[Run]) -> str:
    if not (cut := next((run for run in stage if run.cut_off), None)):
        return ""
    limit = "cost cap" if cut.job.cause == "cost" else "hours"
    return (
        f"The search ended early: its half of the round's {limit} would not take "
        f"{len(stage)} rates to step {cut.pause:,}."
    )


def why(best: Contender, contenders: list[Contender]) -> str:
    if not (run := best.measured):
        return f"No rate could be compared with {best.lr:.1e}, so the round trains at that."
    rivals = [
        (other.validation_loss, other.lr)
        for each in contenders
        for other in each.runs
        if each != best and other.pause == run.pause and other.validation_loss is not None
        if not each.runs[-1].diverged
    ]
    against = ", against {:.4f} for the next best, {:.1e}".format(*min(rivals)) if rivals else ""
    return (
        f"The rate {best.lr:.1e} won, with a validation loss of {run.validation_loss:.4f} "
        f"by step {run.step:,}{against}."
    )


def fates(best: Contender, contenders: list[Contender], stage: list[Run]) -> str:
    """What else an owner would ask: what diverged, and whether a better rate may lie further out."""
    said = []
    if diverged := [f"{each.lr:.1e}" for each in contenders if each.runs[-1].diverged]:
        said.append(f"Training diverged at {', '.join(diverged)}.")
    if best.runs[-1] not in stage:
        said.append("The winner had been out, so it starts again.")
    elif best in (contenders[0], contenders[-1]) and not any(run.cut_off for run in stage):
        side = "lowe" if best == contenders[0] else "highe"
        said.append(f"It is the {side}st that was tried, so a {side}r one may be better still.")
    return " ".join(said)
