"""`dpo` and `kto`, which set each answer's probability against the reference's: the model as the round began.

Each example has two sequences whose nats under the reference are needed. They are computed once, and kept
with the checkpoint. An adapter's first weights are small, so it puts them back for the examples that a step
sees for the first time. A whole model has no room for that, and reads all examples before its first step.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain

import numpy as np

from nodeagent.engine.objectives.formulas import Dpo, Kto, Loss
from nodeagent.engine.objectives.supervised import Supervised
from nodeagent.engine.tokens.examples import TokenSequence
from nodeagent.engine.training import plan
from nodeagent.engine.training.data import Data
from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.events import Activity
from nodeagent.protocol.specs import WHOLE_MODEL
from nodeagent.protocol.tensors import Stored


class Pairs(Supervised):
    @cached_property
    def known(self) -> dict[Data, np.ndarray]:
        return {data: np.full((len(data), 2), np.nan, np.float32) for data in (self.train, self.validation)}

    def both(self, data: Data, index: int) -> list[TokenSequence]:
        return data.examples[index]

    def reference(self, data: Data, indices: Sequence[int]) -> np.ndarray:
        known = self.known[data]
        if new := [index for index in indices if np.isnan(known[index]).any()]:
            with self.learner.as_it_began():
                known[new] = self.learner.nats(list(chain(*(self.both(data, n) for n in new)))).reshape(-1, 2)
        return known[list(indices)].astype(float)

    def begin(self) -> None:
        if self.recipe.method not in WHOLE_MODEL or self.progress.step:
            return
        size = self.recipe.batch_size
        for data in self.known:
            for start in range(0, len(data), size):
                self.job.phase("Reading the reference", start, len(data), "rows")
                self.job.obey_stop()
                if not np.isfinite(self.reference(data, range(len(data))[start : start + size])).all():
                    raise Refusal("The model's numbers are not finite before its first step.")
        self.job.phase(Activity.TRAINING)

    def loss(self, step: int) -> Loss:
        return self.over(self.train, self.indices(step))

    def validate(self) -> float:
        return self.learner.measure(self.over(self.validation, range(len(self.validation))))

    def over(self, data: Data, indices: Sequence[int]) -> Loss:
        return Dpo(data.sequences(indices), self.reference(data, indices).ravel(), self.recipe.beta)

    def tensors(self) -> Stored:
        return {"reference": np.concatenate(list(self.known.values()))}

    def restore(self, tensors: Stored) -> None:
        self.known = dict(
            zip(self.known, np.split(np.array(tensors["reference"]), [len(self.train)]), strict=True)
        )


class Ratings(Pairs):
    """An example's second sequence is its prompt with another's answer, which shows the model's drift."""

    @cached_property
    def worths(self) -> dict[Data, np.ndarray]:
        """Good and bad answers count alike in all, however few there are of one."""
        good = {data: np.array([row["good"] for row in data.rows()], bool) for data in self.known}
        share = good[self.train].mean()
        sizes = (0.5 / share, 0.5 / (1 - share)) if 0 < share < 1 else (1, 1)
        return {data: np.where(own, sizes[0], -sizes[1]) for data, own in good.items()}

    @cached_property
    def others(self) -> dict[Data, np.ndarray]:
        orders = {data: plan.epoch_order(len(data), self.recipe.seed, 0) for data in self.known}
        return {data: np.roll(order, 1)[np.argsort(order)] for data, order in orders.items()}

    def both(self, data: Data, index: int) -> list[TokenSequence]:
        (own,), (other,) = data.examples[index], data.examples[int(self.others[data][index])]
        room = data.encoder.max_length - len(own.prompt)
        return [own, TokenSequence.of(own.prompt, other.answer[:room])]

    def over(self, data: Data, indices: Sequence[int]) -> Loss:
        reference = self.reference(data, indices)
        own, mismatched = map(list, zip(*(self.both(data, index) for index in indices), strict=True))
        drift = (reference[:, 1] - self.learner.nats(mismatched)).mean()
        return Kto(own, reference[:, 0], self.recipe.beta, self.worths[data][list(indices)], drift)
