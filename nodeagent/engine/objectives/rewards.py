"""`reward`: of several answers sampled for a prompt, those that the scorer marks highest become likelier."""

import hashlib
import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain

import numpy as np

from nodeagent.engine.decoding.rows import Row
from nodeagent.engine.exams.questions import Examiner, clipped
from nodeagent.engine.job import Ending
from nodeagent.engine.objectives.formulas import Grpo, Loss
from nodeagent.engine.objectives.rollouts import Rollouts
from nodeagent.engine.objectives.supervised import Supervised
from nodeagent.engine.tokens.examples import TokenSequence
from nodeagent.engine.training.data import Data
from nodeagent.protocol import scorers
from nodeagent.protocol.chat import Sampling
from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.events import ADVISED_AFTER, Sample, Samples, skipping_advice
from nodeagent.protocol.messages import Result
from nodeagent.protocol.rows import ExamRow, answer_text

SHOWN_TIMES, SHOWN_ANSWERS, SHOWN_BYTES = 20, 8, 600
HOPELESS_AFTER = 200  # groups


class Rewards(Supervised):
    is_planned = False

    def begin(self) -> None:
        example = self.train.examples[0][0].ids[: 4 * self.progress.pass_tokens].tolist()
        self.rollouts = Rollouts(self.learner, example, self.train.encoder.max_length)

    def loss(self, step: int) -> Loss:
        indices, samples = self.indices(step), range(self.recipe.samples)
        samplings = [
            [Sampling(temperature=1, seed=self._seed(step, n, each)) for each in samples] for n in indices
        ]
        rows, groups, texts, rewards = self._marked(self.train, indices, samplings)
        if not all(math.isfinite(row.nats) for row in chain(*groups)):
            detail = (
                f"The model's numbers are no longer finite at step {step:,}. Start a round with a lower rate."
            )
            raise Ending(Result(outcome="failed", cause="non_finite", detail=detail))
        loss = Grpo([[TokenSequence.of(row.prompt, row.ids) for row in group] for group in groups], rewards)
        self._count(loss.teaches, rewards)
        loss.known |= self.progress.model_dump(include={"groups", "skipped", "solved"})
        if self.learner.first:
            loss.known["distance"] = self._distance([group[0] for group in groups])
        if (step - 1) % math.ceil(self.progress.steps / SHOWN_TIMES) == 0 or step == self.progress.steps:
            shown = int(np.ptp(rewards, axis=1).argmax())
            self._show(step, rows[shown], texts[shown], rewards[shown])
        return loss

    def _seed(self, step: int, index: int, sample: int) -> int:
        return int.from_bytes(
            hashlib.shake_128(f"{self.recipe.seed}/{step}/{index}/{sample}".encode()).digest(7)
        )

    def _marked(
        self, data: Data, indices: Iterable[int], samplings: list[list[Sampling]]
    ) -> tuple[list[ExamRow], list[list[Row]], list[list[str]], np.ndarray]:
        """Answers are read and marked as a sitting's are."""
        rows: list[ExamRow] = [
            {
                "messages": row["messages"][:-1],
                "references": row["messages"][-1:],
                "tools": row.get("tools", []),
            }
            for row in data.rows(indices)
        ]
        for row in rows:
            if not row["tools"]:
                del row["tools"]
        examiner = Examiner(rows, replace(data.encoder), self.spec.answer_limit, self.job.log)
        groups, mark = self.rollouts.answer(examiner, samplings), scorers.SCORERS[self.spec.scorer].mark
        answers = [
            [examiner.cut(question, each.ids) for each in group]
            for question, group in zip(examiner.questions, groups, strict=True)
        ]
        # One that was cut off may pass by luck, and would teach the model not to stop.
        rewards = [
            [each.stopped * (mark(row, each) or 0) for each in own]
            for row, own in zip(rows, answers, strict=True)
        ]
        return rows, groups, [[each.text for each in own] for own in answers], np.array(rewards, float)

    def _distance(self, rows: list[Row]) -> float:
        """Over one answer to each prompt."""
        with self.learner.as_it_began():
            reference = self.learner.nats([TokenSequence.of(row.prompt, row.ids) for row in rows])
        moved = reference + [sum(row.chances) for row in rows]
        return np.abs(moved).sum() / sum(len(row.ids) for row in rows)

    def _count(self, teaches: np.ndarray, rewards: np.ndarray) -> None:
        progress, before = self.progress, self.progress.groups
        progress.groups += len(teaches)
        progress.skipped += int((~teaches).sum())
        progress.solved += int((rewards.min(1) == 1).sum())
        if before < ADVISED_AFTER <= progress.groups:
            self.job.log(self._advice())
        if progress.groups >= HOPELESS_AFTER:
            self._require_teaching()

    def _advice(self) -> str:
        return skipping_advice(self.progress.groups, self.progress.skipped, self.progress.solved)

    def _require_teaching(self) -> None:
        if self.progress.skipped == self.progress.groups:
            raise Refusal(self._advice())

    def _show(self, step: int, row: ExamRow, texts: list[str], rewards: np.ndarray) -> None:
        order = np.argsort(-rewards, kind="stable")
        picks = order[np.linspace(0, len(order) - 1, min(len(order), SHOWN_ANSWERS)).astype(int)]
        self.job.emit(
            Samples(
                step=step,
                prompt=clipped(answer_text(row["messages"][-1]), SHOWN_BYTES),
                reference=clipped(scorers.references(row)[0], SHOWN_BYTES),
                answers=[Sample(text=clipped(texts[n], SHOWN_BYTES), reward=rewards[n]) for n in picks],
            )
        )

    def validate(self) -> float:
        """What greedy answers lack of the full reward."""
        every = range(len(self.validation))
        return 1 - float(self._marked(self.validation, every, [[Sampling()] for _ in every])[3].mean())

    def describe(self, validated: float) -> str:
        return f"reward {1 - validated:.1%}"

    def end(self) -> None:
        self._require_teaching()
        self.job.log(self._advice())
