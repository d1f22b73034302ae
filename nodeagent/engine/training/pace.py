"""How fast training goes, and so when it will end and how many steps fit before a deadline."""

from collections import deque

FIT_AFTER_STEPS = 3
FIT_MARGIN = 0.85
FORECAST_SECONDS = 20


class Pace:
    def __init__(self) -> None:
        self._recent: deque[tuple[float, int]] = deque(maxlen=50)
        self._steps = 0

    def add(self, seconds: float, tokens: int) -> None:
        self._steps += 1
        if self._steps == 2:
            self._recent.clear()  # the first step also pays for warming up
        self._recent.append((seconds, tokens))

    @property
    def step_seconds(self) -> float:
        return sum(seconds for seconds, _ in self._recent) / len(self._recent)

    @property
    def tokens_per_second(self) -> float:
        return sum(tokens for _, tokens in self._recent) / sum(seconds for seconds, _ in self._recent)

    def fit(self, step: int, steps: int, seconds: float, overhead: float) -> int:
        """The last step that still ends within `seconds`, where each costs `overhead` times more for
        validation. A schedule only ever gets shorter, and with a margin, so that it seldom changes twice."""
        cost = self.step_seconds * (1 + overhead)
        if self._steps < FIT_AFTER_STEPS or (steps - step) * cost <= seconds * 0.95:
            return steps
        return min(steps, step + max(1, int(FIT_MARGIN * seconds / cost)))


class Forecast:
    """The first word on how long a step takes. It goes by tokens, since steps differ in size."""

    def __init__(self, step_tokens: float) -> None:
        self.step_tokens = step_tokens
        self.given = False
        self._steps = self._tokens = 0
        self._seconds = 0.0

    def step_seconds(self, tokens: int, seconds_in_step: float) -> float | None:
        """Takes a pass. Answers once: after a few steps, or sooner if they are slow."""
        self._tokens += tokens
        seconds = self._seconds + seconds_in_step
        if self.given or (self._steps < FIT_AFTER_STEPS and seconds < FORECAST_SECONDS):
            return None
        self.given = True
        return seconds / self._tokens * self.step_tokens

    def end_step(self, seconds: float) -> None:
        self._steps += 1
        self._seconds += seconds
        if self._steps == 1:  # it also pays for warming up
            self._tokens, self._seconds = 0, 0.0
