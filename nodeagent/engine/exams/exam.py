"""An `exam` job: a model answers every row, greedily. The hub does the scoring."""

import math
import sys
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch

from nodeagent.engine import devices, memory, precision
from nodeagent.engine.decoding import attention, confidence, probe
from nodeagent.engine.decoding.fast import FastDecoder
from nodeagent.engine.decoding.grammars import Grammars
from nodeagent.engine.decoding.passes import by_length
from nodeagent.engine.decoding.plain import PlainDecoder
from nodeagent.engine.decoding.rows import Row
from nodeagent.engine.exams.batches import by_prefix
from nodeagent.engine.exams.questions import BYTES_IN_TOKEN, Question
from nodeagent.engine.exams.sitting import Sitting
from nodeagent.engine.job import Ending, Job
from nodeagent.engine.models import fetching, students
from nodeagent.engine.tokens import rendering
from nodeagent.engine.tokens.examples import common_length
from nodeagent.protocol import adapter
from nodeagent.protocol.messages import Result
from nodeagent.protocol.specs import ADAPTER, Answer, ExamSpec

SMALLEST_PASS = 16
STEP_SHARE = 32  # however few its rows, a step reads all the weights, and costs about this share of a pass
OUT_OF_MEMORY = (
    "Out of memory, even with one row at a time. Use a smaller student or a machine with more memory."
)


def sit(job: Job, spec: ExamSpec) -> Result:
    device = devices.claim(job.task.device)
    archive = job.folder.inputs / ADAPTER if (job.folder.inputs / ADAPTER).exists() else None
    folder, revision = fetching.locate(job, spec.student, weights=not (archive and adapter.is_model(archive)))
    renderer = rendering.for_model(folder, archive, spec.thinking)
    model = students.ready(job, folder, revision, device, archive, spec.method, spec.precision)
    vocabulary = model.get_input_embeddings().num_embeddings
    sitting = Sitting(job, spec, renderer, students.context_length(model), vocabulary)
    sitter = Sitter(model, sitting)
    return sitting.run(
        sitter.groups,
        sitter.answer,
        lambda: (
            {"revision": revision, "peak_memory_mib": devices.peak_memory_mib(device)}
            | precision.summary(model)
        ),
    )


class Sitter:
    """Chooses how to decode, and goes on with less when memory runs out, or in fp32 when fp16 overflows."""

    def __init__(self, model: Any, sitting: Sitting) -> None:
        self.model, self.sitting, self.job = model, sitting, sitting.job
        tokens = max(devices.pass_tokens(model.device) >> self.job.task.memory_setbacks, SMALLEST_PASS)
        self.decoder: FastDecoder | PlainDecoder = FastDecoder(model, tokens, sitting.pulse)
        self.grammars = Grammars(sitting.renderer, model.get_input_embeddings().num_embeddings)
        # A prefix that gets batches of its own must save more than their steps cost.
        answers = [len(q) - len(q.prompt) for q in sitting.questions if q.prompt]
        prefixes = by_prefix(sitting.questions, max(answers, default=0) * tokens // STEP_SHARE)
        self._prefix_of = {question.row: each for each in prefixes for question in each.questions}

    def groups(self, waiting: list[Question]) -> list[list[Question]]:
        memory.retrying(self._check, self._economise, OUT_OF_MEMORY)
        return self._batches(waiting)

    def _batches(self, questions: list[Question]) -> list[list[Question]]:
        decoder = self.decoder
        if isinstance(decoder, PlainDecoder):
            # Answering makes logits for one position of each row, so it has room for more than a pass.
            return by_length(
                questions, lambda each: len(each) or 1, 0 if decoder.alone else 2 * decoder.pass_tokens
            )
        parts: dict[int, list[Question]] = {}
        for question in questions:
            parts.setdefault(id(self._prefix_of[question.row]), []).append(question)
        return [batch for part in parts.values() for batch in by_length(part, self._size, decoder.budget)]

    def _size(self, question: Question) -> int:
        """The tokens that a row is likely to keep in the cache."""
        talkative = len(question.prompt) + self.sitting.room(question) // BYTES_IN_TOKEN
        own = max(len(question), talkative) if question.prompt else sum(map(len, question.reference))
        return max(own - len(self._prefix_of[question.row].ids), 1) * (2 if question.rejected else 1)

    def answer(self, questions: list[Question]) -> list[Answer]:
        def compute() -> dict[int, list[Row]]:
            return {
                row: each for batch in self._batches(questions) for row, each in self._read(batch).items()
            }

        rows = memory.retrying(compute, self._economise, OUT_OF_MEMORY)
        finite = all(math.isfinite(row.nats) for own in rows.values() for row in own)
        if not finite and precision.may_widen(self.model, self.sitting.spec.precision):
            self._widen()
            return self.answer(questions)
        return [self._answer(question, rows[question.row]) for question in questions]

    def _read(self, questions: list[Question]) -> dict[int, list[Row]]:
        rows, decoder = {question.row: self._rows(question) for question in questions}, self.decoder
        shared, every = len(self._prefix_of[questions[0].row].ids), [r for own in rows.values() for r in own]
        if any(question.rejected for question in questions):  # it may follow another prompt
            first = np.array(every[0].prompt[:shared])
            shared = min(common_length(first, np.array(row.prompt[:-1])) for row in every)
        fast = isinstance(decoder, FastDecoder)
        budget = decoder.budget if isinstance(decoder, FastDecoder) else sys.maxsize
        with attention.installed(self.model) if fast else nullcontext():
            # More than one batch only for a text whose windows do not fit together.
            for batch in by_length(every, lambda row: len(row.prompt) + len(row.reference) - shared, budget):
                decoder.run(batch, shared)
        return rows

    def _rows(self, question: Question) -> list[Row]:
        sitting, shape = self.sitting, self.sitting.spec.shape
        read = filter(None, [*question.reference, question.rejected])
        rows = [Row(each.prompt, 0, reference=each.answer) for each in read]
        for row in rows[:1] if question.prompt else ():
            row.room, row.ends = sitting.room(question), partial(sitting.is_over, question)
            if shape and not question.tools:
                row.guide = self.grammars.guide([self.grammars.words(shape)], question.opened)
        return rows

    def _widen(self) -> None:
        precision.give_up_fp16(self.job, self.model)
        if isinstance(self.decoder, FastDecoder):  # its cache is in fp16, and its probe may have overflowed
            self.decoder.forget()
            memory.retrying(self._check, self._economise, OUT_OF_MEMORY)

    def _check(self) -> None:
        """With the exam's longest row."""
        decoder, sitting = self.decoder, self.sitting
        assert isinstance(decoder, FastDecoder)
        reach = max((max(len(q), len(q.prompt) + sitting.room(q)) for q in sitting.questions), default=0)
        ids, shared = list[int](), 0
        if (longest := max(sitting.questions, key=len, default=None)) and longest.reference:
            ids = longest.reference[0].ids[: 4 * decoder.pass_tokens].tolist()
            shared = len(self._prefix_of[longest.row].ids)
        if not probe.suits(self.job, decoder, ids, shared, reach):
            alone = probe.neighbours_matter(self.model, reach)
            self.decoder = PlainDecoder(self.model, decoder.pass_tokens, sitting.pulse, alone)

    def _economise(self) -> bool:
        if self.decoder.pass_tokens <= SMALLEST_PASS:
            return False
        self.decoder.pass_tokens //= 2
        self.job.log(f"Short of memory: going on with passes of {self.decoder.pass_tokens:,} tokens.")
        return True

    def _answer(self, question: Question, rows: list[Row]) -> Answer:
        if not math.isfinite(sum(row.nats for row in rows)):
            raise self._not_finite(question.row)
        answer = question.unanswered()
        if question.prompt:
            if rows[0].refusal:
                raise rows[0].refusal
            answer = self.sitting.cut(question, rows[0].ids)
            answer.confidence = confidence.of(rows[0], self.sitting.renderer) if answer.stopped else 0
        if question.rejected:
            answer.rejected_nats = rows[-1].nats
        if question.reference:
            answer.nats = sum(row.nats for row in rows[: len(question.reference)])
            answer.reference_tokens = sum(int(sequence.trained.sum()) for sequence in question.reference)
        return answer

    def _not_finite(self, row: int) -> Ending:
        """Such a model's answers would score zero, and any other would seem to beat it."""
        detail = f"The model's numbers are not finite on exam row {row + 1}, so its answers mean nothing."
        if precision.of(self.model) == torch.float16:
            detail += f" {devices.FP16_ADVICE}"
        return Ending(Result(outcome="failed", cause="non_finite", detail=detail))
