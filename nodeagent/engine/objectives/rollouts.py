"""Has the model that is being trained answer prompts, through the one decoder."""

import math
from contextlib import nullcontext
from functools import partial
from itertools import chain

from nodeagent.engine import memory
from nodeagent.engine.decoding import attention, probe
from nodeagent.engine.decoding.fast import FastDecoder
from nodeagent.engine.decoding.passes import by_length
from nodeagent.engine.decoding.plain import PlainDecoder
from nodeagent.engine.decoding.rows import Row
from nodeagent.engine.exams.questions import BYTES_IN_TOKEN, Examiner
from nodeagent.engine.training.learner import OUT_OF_MEMORY, Learner
from nodeagent.protocol.chat import Sampling

# Answering keeps nothing for a backward pass, so its passes can be larger than training's.
LARGER = 2


class Rollouts:
    def __init__(self, learner: Learner, example: list[int], reach: int) -> None:
        """`example` is a row to try the fast decoder with, and `reach` the most tokens that any may have."""
        self.learner, self.model = learner, learner.model
        self.fast = FastDecoder(self.model, LARGER * learner.progress.pass_tokens, learner.job.pulse)
        self.model.eval()
        suits = partial(probe.suits, learner.job, self.fast, example, len(example) // 2, reach)
        self.is_fast = memory.retrying(suits, learner.economise, OUT_OF_MEMORY)
        self.model.train()
        self.alone = probe.neighbours_matter(self.model, reach)

    def answer(self, examiner: Examiner, samplings: list[list[Sampling]]) -> list[list[Row]]:
        """For each question, a row for each of its samplings."""
        self.model.eval()  # or gradient checkpointing would switch the caches off
        groups = memory.retrying(
            partial(self._answer, examiner, samplings), self.learner.economise, OUT_OF_MEMORY
        )
        self.model.train()
        if self.learner.widens(sum(row.nats for row in chain(*groups))):
            return self.answer(examiner, samplings)
        return groups

    def _answer(self, examiner: Examiner, samplings: list[list[Sampling]]) -> list[list[Row]]:
        groups = [
            [
                Row(each.prompt, examiner.room(each), partial(examiner.is_over, each), sampling=how)
                for how in own
            ]
            for each, own in zip(examiner.questions, samplings, strict=True)
        ]
        self.fast.pass_tokens = tokens = LARGER * self.learner.progress.pass_tokens
        budget = self.fast.budget if self.is_fast else 0 if self.alone else 2 * tokens

        def size(row: Row) -> int:
            return len(row.prompt) + math.ceil(row.room / BYTES_IN_TOKEN)

        with attention.installed(self.model) if self.is_fast else nullcontext():
            for batch in by_length(chain(*groups), size, budget):
                if self.is_fast:  # a new one, since what another has kept is of other weights
                    self.fast.another().run(batch)
                else:
                    PlainDecoder(self.model, tokens, self.learner.job.pulse, self.alone).run(batch)
        return groups
