"""Reports each step, and works out from the pace when the round will end."""

import math
import time

from nodeagent.engine import devices
from nodeagent.engine.losses import prefix_tree
from nodeagent.engine.objectives.formulas import Measures
from nodeagent.engine.tokens.examples import TokenSequence
from nodeagent.engine.training import plan
from nodeagent.engine.training.pace import Forecast, Pace
from nodeagent.engine.training.setup import Setup
from nodeagent.protocol.events import Step
from nodeagent.protocol.units import duration

LOG_SECONDS = 2
SAMPLED_STEPS = 20  # for the size of an average one


class Reporter:
    def __init__(self, setup: Setup, held_back: int, interval: int) -> None:
        """Validation reads `held_back` sequences after each `interval` steps."""
        self.job, self.spec, self.progress, self.learner = (
            setup.job,
            setup.spec,
            setup.progress,
            setup.learner,
        )
        self.recipe, self.held_back = setup.recipe, held_back
        self.epoch = plan.steps_per_epoch(len(setup.train), setup.recipe)
        # Validation's cost beside training's; a forward pass is under half of a step.
        self.overhead = held_back / setup.recipe.batch_size / 2 / interval
        steps = range(1, min(SAMPLED_STEPS, self.epoch) + 1)
        tokens = sum(self._computed(setup.objective.sequences(step)) for step in steps) / len(steps)
        self.pace, self.forecast = Pace(), Forecast(tokens / (1 + len(self.learner.ranks.followers)))
        self.forecast.given = not setup.objective.is_planned
        self.setup_seconds = time.monotonic() - self.job.started
        self.began = self.logged_at = -math.inf

    def _computed(self, sequences: list[TokenSequence]) -> int:
        return prefix_tree.size(sequences) if self.learner.fast else sum(map(len, sequences))

    def begin_step(self) -> None:
        self.began = time.monotonic()

    def passed(self, sequences: list[TokenSequence]) -> None:
        """A step on a CPU can take minutes, so the first estimate does not wait for a whole one."""
        if self.forecast.given:
            return
        if seconds := self.forecast.step_seconds(self._computed(sequences), time.monotonic() - self.began):
            left = self.progress.steps - self.progress.step
            self.job.log(
                f"At this pace, {left:,} steps take about {duration(left * seconds * (1 + self.overhead))} "
                f"on this {'CPU' if self.learner.model.device.type == 'cpu' else 'GPU'}."
            )

    def end_step(self, sequences: list[TokenSequence]) -> None:
        self.forecast.end_step(time.monotonic() - self.began)
        self.pace.add(time.monotonic() - self.began, sum(map(len, sequences)))

    def affordable(self, longest: int) -> float:
        """The last step that ends in time, if the round is to be fitted to a deadline."""
        deadline = self.job.task.deadline
        if not self.spec.fit or deadline is None:
            return math.inf
        # The last validation and the two sittings come out of the same time.
        later_rows = self.held_back / 2 + 2 * self.spec.exam_rows
        later = later_rows * self.pace.step_seconds / self.recipe.batch_size
        later += 2 * self.setup_seconds if self.spec.exam_rows else 0
        return self.pace.fit(self.progress.step, longest, deadline - time.time() - later, self.overhead)

    def report(self, found: Measures, norm: float, lr: float) -> None:
        step, steps = self.progress.step, self.progress.steps
        event = Step.model_validate(
            found
            | {"step": step, "steps": steps, "epoch": step / self.epoch, "lr": lr, "grad_norm": norm}
            | {
                "tokens_per_second": self.pace.tokens_per_second,
                "peak_memory_mib": devices.peak_memory_mib(self.learner.model.device),
                "seconds_left": (steps - step) * self.pace.step_seconds * (1 + self.overhead),
            }
        )
        if time.monotonic() - self.logged_at >= LOG_SECONDS or step == steps:
            self.logged_at = time.monotonic()
            own = "".join(f"  {name} {found[name]:.3f}" for name in ("margin", "reward") if name in found)
            event.text = (
                f"step {step:,}/{steps:,}  loss {found['loss']:.4f}{own}  lr {lr:.1e}  grad {norm:.2f}  "
                f"{event.tokens_per_second:,.0f} tok/s"
            )
        self.job.emit(event)
