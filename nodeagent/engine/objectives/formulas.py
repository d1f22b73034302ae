"""A step's loss, as a function of its sequences' nats: their negative log-probabilities. Each also gives its
slope by those nats, which is the weight of their tokens in the gradient. A loss is sent to every rank."""

from dataclasses import dataclass

import numpy as np

from nodeagent.engine.losses.weights import Weight, counts
from nodeagent.engine.tokens.examples import TokenSequence

Measures = dict[str, float]  # `loss`, and other fields of a step's event
STEADIER = 1e-4  # added to the spread of a group's rewards


@dataclass(frozen=True, slots=True)
class Numbered(TokenSequence):
    number: int  # its place in the step, whichever pass and rank it goes to


def sigmoid(x: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -x))


class Loss:
    """Cross-entropy. Dividing by the tokens of the whole step makes its passes add up to one large batch."""

    together = 1  # so many neighbours must share a pass

    def __init__(self, sequences: list[TokenSequence]) -> None:
        self.sequences: list[TokenSequence] = [Numbered(s.ids, s.trained, n) for n, s in enumerate(sequences)]
        self.tokens = int(counts(sequences).sum())

    def weight(self, numbers: np.ndarray, scale: float) -> Weight:
        """For a pass over the sequences with these numbers."""
        return scale / self.tokens

    def measures(self, nats: np.ndarray) -> Measures:
        return {"loss": nats.sum() / self.tokens}


class Anchored(Loss):
    """An answer's reward is how much likelier it has become than under the reference, times beta."""

    def __init__(self, sequences: list[TokenSequence], reference: np.ndarray, beta: float) -> None:
        super().__init__(sequences)
        self.reference, self.beta = reference, beta

    def rewards(self, numbers: np.ndarray | slice, nats: np.ndarray) -> np.ndarray:
        return self.beta * (self.reference[numbers] - nats)

    def compared(self, nats: np.ndarray, good: np.ndarray) -> Measures:
        rewards = self.rewards(slice(None), nats)
        found = {"distance": np.abs(self.reference - nats).sum() / self.tokens}
        if good.any():
            found["reward"] = rewards[good].mean()
        if good.any() and not good.all():
            found["margin"] = found["reward"] - rewards[~good].mean()
        return found


class Dpo(Anchored):
    """Rafailov et al. 2023. Each better answer is followed by its worse one."""

    together = 2

    def weight(self, numbers: np.ndarray, scale: float) -> Weight:
        def slopes(nats: np.ndarray) -> np.ndarray:
            rewards = self.rewards(numbers, nats)
            pull = self.beta * sigmoid(rewards[1::2] - rewards[::2]) / (len(self.sequences) / 2)
            return scale * np.outer(pull, [1, -1]).ravel()

        return slopes

    def measures(self, nats: np.ndarray) -> Measures:
        rewards = self.rewards(slice(None), nats)
        loss = np.logaddexp(0, rewards[1::2] - rewards[::2]).mean()
        return {"loss": loss} | self.compared(nats, np.arange(len(nats)) % 2 == 0)


class Kto(Anchored):
    """Ethayarajh et al. 2024. A good answer should gain more than `drift`, which is what answers to other
    prompts have gained, and a bad one less. `worths` are above zero for good answers, and below for bad."""

    def __init__(
        self,
        sequences: list[TokenSequence],
        reference: np.ndarray,
        beta: float,
        worths: np.ndarray,
        drift: float,
    ) -> None:
        super().__init__(sequences, reference, beta)
        self.worths, self.baseline = worths, beta * np.maximum(drift, 0)

    def shortfalls(self, numbers: np.ndarray | slice, nats: np.ndarray) -> np.ndarray:
        return sigmoid(np.sign(self.worths[numbers]) * (self.baseline - self.rewards(numbers, nats)))

    def weight(self, numbers: np.ndarray, scale: float) -> Weight:
        def slopes(nats: np.ndarray) -> np.ndarray:
            short = self.shortfalls(numbers, nats)
            return scale * self.beta * self.worths[numbers] * short * (1 - short) / len(self.sequences)

        return slopes

    def measures(self, nats: np.ndarray) -> Measures:
        loss = (np.abs(self.worths) * self.shortfalls(slice(None), nats)).mean()
        return {"loss": loss} | self.compared(nats, self.worths > 0)


class Grpo(Loss):
    """Shao et al. 2024, with each token counting alike and no penalty for distance, as in Yu et al. 2025. One
    update follows each sampling, so the ratio of probabilities is one, and nothing needs clipping.

    Groups with equal rewards have no gradient, and answers that are the same need only one pass."""

    def __init__(self, groups: list[list[TokenSequence]], rewards: np.ndarray) -> None:
        spreads = rewards.std(1, ddof=1, keepdims=True)
        advantages = (rewards - rewards.mean(1, keepdims=True)) / (spreads + STEADIER)
        self.teaches = np.ptp(rewards, axis=1) > 0
        distinct: dict[tuple[int, bytes], tuple[TokenSequence, float]] = {}
        for number in np.flatnonzero(self.teaches).tolist():
            for answer, advantage in zip(groups[number], advantages[number], strict=True):
                key = number, answer.ids.tobytes()
                distinct[key] = answer, advantage + distinct.get(key, (answer, 0))[1]
        super().__init__([answer for answer, _ in distinct.values()])
        self.tokens = sum(int(counts(group).sum()) for group in groups)
        self.slopes = np.array([advantage for _, advantage in distinct.values()]) / max(self.tokens, 1)
        self.known = {"reward": rewards.mean()}

    def weight(self, numbers: np.ndarray, scale: float) -> Weight:
        return scale * self.slopes[numbers]

    def measures(self, nats: np.ndarray) -> Measures:
        loss = -(self.slopes * counts(self.sequences)).sum() if np.isfinite(nats).all() else np.nan
        return {"loss": loss} | self.known
