"""How long a round trains, and at what rate. All state is in `Progress`, so a resume cannot drift."""

import math

from nodeagent.engine.training import plan
from nodeagent.protocol.checkpoint import Progress
from nodeagent.protocol.specs import DEFAULT_EPOCHS, Recipe

MOST_WARM_UP = 20
HELD = 50  # steps at the peak. Held for longer, its noise hides from validation that the model still learns
GAIN, LEAST_GAIN = 0.005, 0.001  # of the validation loss, and in nats: less does not count as improving
PATIENCE = 2  # validations without a gain, or a quarter of the steps up to the last gain if that is more
DECAY = 0.25  # steps in which the rate is brought down, for each before them
LEAST_DECAY = 5
MOST_EPOCHS, MOST_STEPS = 10, 200  # whichever is more


class Cosine:
    """For a round whose length is known."""

    def __init__(self, recipe: Recipe, progress: Progress, examples: int, held_back: int) -> None:
        self.recipe, self.progress = recipe, progress
        self.epoch = plan.steps_per_epoch(examples, recipe)
        self.interval = plan.validation_interval(examples, held_back, recipe)

    def rate(self, step: int) -> float:
        return plan.learning_rate(self.recipe.lr, step, self.progress.steps)

    def stepped(self, affordable: float) -> str:
        """Takes the last step that would end in time. Like `validated`, returns what to log."""
        if affordable >= (planned := self.progress.steps):
            return ""
        self.progress.steps = int(affordable)
        return f"Shortened the schedule from {planned:,} to {affordable:,} steps, to end in time."

    def validated(self, loss: float) -> str:
        return ""

    @property
    def longest(self) -> int:
        return self.progress.steps


class UntilFlat(Cosine):
    """Eases the rate as one over the root of the step while validation improves, and then brings it down.

    `steps` is the present plan. It starts at three epochs, and moves either way until the rate falls.
    """

    def rate(self, step: int) -> float:
        progress = self.progress
        share = min(1, step / min(MOST_WARM_UP, math.ceil(0.05 * DEFAULT_EPOCHS * self.epoch)))
        share *= min(1, math.sqrt(HELD / step))
        if progress.decay_from is not None:
            share *= (progress.steps + 1 - step) / (progress.steps + 1 - progress.decay_from)
        return self.recipe.lr * share

    def stepped(self, affordable: float) -> str:
        progress, note = self.progress, super().stepped(affordable)
        if progress.decay_from is None and self._soonest_end >= progress.steps:
            further = max(progress.steps + self.epoch, self._soonest_end + self.interval)
            progress.steps = int(min(further, self.longest, affordable))
            if self._soonest_end >= progress.steps:
                why = "Time is short" if affordable < self.longest else "That is the most that it trains"
                return f"{note} {self._decay(why)}".strip()
        return note

    def validated(self, loss: float) -> str:
        progress = self.progress
        before = progress.gain_loss
        if loss < (math.inf if before is None else before - max(GAIN * before, LEAST_GAIN)):
            progress.gain_step, progress.gain_loss = progress.step, loss
        patience = max(PATIENCE * self.interval, progress.gain_step / 4)
        flat = progress.step - progress.gain_step >= patience
        if progress.decay_from is not None or not flat or self._soonest_end < self.epoch:  # every row is seen
            return ""
        progress.steps = min(progress.steps, self._soonest_end)
        return self._decay("Validation has stopped improving")

    @property
    def longest(self) -> int:
        ending = self.progress.decay_from is not None
        return self.progress.steps if ending else max(MOST_EPOCHS * self.epoch, MOST_STEPS)

    @property
    def _soonest_end(self) -> int:
        return self.progress.step + max(LEAST_DECAY, math.ceil(DECAY * self.progress.step))

    def _decay(self, why: str) -> str:
        self.progress.decay_from = self.progress.step
        return f"{why}, so the rate now falls, and the round ends at step {self.progress.steps:,}."


def choose(recipe: Recipe, progress: Progress, examples: int, held_back: int) -> Cosine:
    open_ended = recipe.early_stop and held_back and not (recipe.epochs or recipe.max_steps)
    return (UntilFlat if open_ended else Cosine)(recipe, progress, examples, held_back)
