"""An `exam` job: a model answers every row, greedily. The hub does the scoring."""

import math
import time
from dataclasses import dataclass
from typing import Any

import torch
from jinja2 import TemplateError
from transformers import GenerationConfig

from nodeagent.engine import devices, lora, memory, plan, prefix, students
from nodeagent.engine.examples import Encoder, Sequence, fit_turn, windows
from nodeagent.engine.job import Ending, Job
from nodeagent.engine.loss import token_losses
from nodeagent.engine.rendering import Renderer
from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.messages import Result
from nodeagent.protocol.rows import ExamRow, load_lines, with_system
from nodeagent.protocol.specs import ADAPTER, ANSWERS, EXAM_ROWS, Answer, ExamSpec

TEXT_WINDOW = 1024
OUT_OF_MEMORY = (
    "Out of memory, even with one row at a time. Use a smaller student or a machine with more memory."
)


@dataclass
class Question:
    row: int
    prompt: list[int]  # empty when there is nothing to answer: raw text, or a prompt that cannot fit
    reference: list[Sequence]

    def __len__(self) -> int:
        return max(map(len, self.reference), default=len(self.prompt))


def sit(job: Job, spec: ExamSpec) -> Result:
    device = devices.claim(job.task.device)
    folder, revision = students.locate(job, spec.student)
    renderer = Renderer(folder)
    model = students.load(job, folder, revision, device)
    if (job.folder.inputs / ADAPTER).exists():
        model = lora.attach_saved(model, job.folder.inputs / ADAPTER)
        # Merging is faster, but half precision would round much of a small adapter away.
        model = model.merge_and_unload() if model.dtype == torch.float32 else model.get_base_model()
    sitter = Sitter(job, model, renderer, spec)
    with (job.folder.inputs / EXAM_ROWS).open("rb") as file:
        questions = [sitter.question(index, row) for index, row in enumerate(load_lines(file))]
    for note in sitter.encoder.notes("exam rows"):
        job.log(note)

    answers = saved_answers(job)
    job.phase("Answering", len(answers), len(questions), "rows")
    waiting = [question for question in questions if question.row not in answers]
    began = time.monotonic()
    for group in sitter.groups(waiting):
        cause = job.stop_cause()
        if answers and (cause or job.checkpoint_due()):
            job.save_checkpoint(len(answers), dump(answers))
        if cause:
            return Result(outcome="snapshot", cause=cause)
        answers |= {answer.row: answer for answer in sitter.answer(group)}
        job.phase("Answering", len(answers), len(questions), "rows")
    seconds = time.monotonic() - began

    job.write(job.folder.outputs / ANSWERS, dump(answers))
    job.log(f"Answered {len(waiting):,} rows in {seconds:.1f} s.")
    summary = {
        "revision": revision,
        "rows_per_second": len(waiting) / seconds if waiting else None,
        "peak_memory_mib": devices.peak_memory_mib(device),
    }
    return Result(outcome="done", outputs=[ANSWERS], summary=summary)


def dump(answers: dict[int, Answer]) -> bytes:
    return b"".join(answers[row].model_dump_json().encode() + b"\n" for row in sorted(answers))


def saved_answers(job: Job) -> dict[int, Answer]:
    """A sitting's checkpoint is its answers so far."""
    if not (steps := job.folder.saved_steps()):
        return {}
    lines = job.folder.checkpoint(steps[-1]).read_bytes().splitlines()
    try:
        answers = {answer.row: answer for answer in map(Answer.model_validate_json, lines)}
    except ValueError as error:
        raise job.damaged_checkpoint(steps[-1]) from error
    job.log(f"Continuing after {len(answers):,} answers.")
    return answers


class Sitter:
    def __init__(self, job: Job, model: Any, renderer: Renderer, spec: ExamSpec) -> None:
        self.job, self.model, self.renderer, self.spec = job, model.eval(), renderer, spec
        self.context = students.context_length(model)
        vocabulary = model.get_input_embeddings().num_embeddings
        self.encoder = Encoder(renderer, spec.system, self.context, vocabulary)
        self.pass_tokens = devices.pass_tokens(model.device) >> job.task.memory_setbacks
        self.ends = sorted({renderer.end, renderer.eos})
        # A student's own settings may sample, or penalise repeats.
        model.generation_config = GenerationConfig(
            do_sample=False, eos_token_id=self.ends, pad_token_id=renderer.end
        )

    def question(self, index: int, row: ExamRow) -> Question:
        self.encoder.watch_for_special(row)
        if "messages" not in row:
            ids = self.encoder.raw_ids(
                {"text": row["text"]} if "text" in row else {"input_ids": row["input_ids"]}
            )
            return Question(index, [], windows(ids, min(TEXT_WINDOW, self.context)))
        messages, reference = with_system(row["messages"], self.spec.system), row["references"][0]
        try:
            sequence, whole = fit_turn(self.renderer, messages, reference, row.get("tools"), self.context)
        except TemplateError as error:
            raise Refusal(f"The student's template refuses exam row {index + 1}: {error}") from error
        if not sequence:
            self.job.log(f"Row {index + 1} is longer than the student's context, and counts as unanswered.")
            return Question(index, [], [])
        self.encoder.shortened += not whole
        return Question(index, sequence.ids[~sequence.trained].tolist(), [sequence])

    def groups(self, questions: list[Question]) -> list[list[Question]]:
        # Answering makes logits for one position of each row, so it has room for more than a pass.
        shared = self._shared(questions)
        return plan.passes(questions, lambda each: prefix.cost(len(each), shared), 2 * self.pass_tokens)

    def _shared(self, questions: list[Question]) -> int:
        return prefix.length(self.model, (each for question in questions for each in question.reference))

    def answer(self, questions: list[Question]) -> list[Answer]:
        def economise() -> bool:
            if self.pass_tokens < max(1, min(map(len, questions))):
                return False
            self.pass_tokens //= 2
            self.job.log(f"Short of memory: going on with passes of {self.pass_tokens:,} tokens.")
            return True

        def compute() -> list[Answer]:
            return [answer for group in self.groups(questions) for answer in self._answer(group)]

        return memory.retrying(compute, economise, OUT_OF_MEMORY)

    @torch.inference_mode()
    def _answer(self, questions: list[Question]) -> list[Answer]:
        answers = {q.row: Answer(row=q.row, stopped=bool(q.reference)) for q in questions}
        asked = [question for question in questions if question.prompt]
        shared = self._shared(questions)
        for question, ids in zip(asked, self._generate([q.prompt for q in asked], shared), strict=True):
            answer = answers[question.row]
            answer.text, answer.stopped, answer.tokens = self._cut(ids)
        self._weigh(questions, answers, shared)
        return list(answers.values())

    def _weigh(self, questions: list[Question], answers: dict[int, Answer], shared: int) -> None:
        parts = [(answers[q.row], sequence) for q in questions for sequence in q.reference]
        for group in plan.passes(parts, lambda part: prefix.cost(len(part[1]), shared), self.pass_tokens):
            counts = [int(sequence.trained.sum()) for _, sequence in group]
            losses = token_losses(self.model, [sequence for _, sequence in group], shared).split(counts)
            for (answer, _), loss in zip(group, losses, strict=True):
                answer.nats = (answer.nats or 0) + loss.sum().item()
                answer.reference_tokens += len(loss)
                if not math.isfinite(answer.nats):
                    raise self._not_finite(answer.row)
            self.job.pulse()

    def _not_finite(self, row: int) -> Ending:
        """Such a model's answers would score zero, and any other would seem to beat it."""
        detail = f"The model's numbers are not finite on exam row {row + 1}, so its answers mean nothing."
        if self.model.dtype == torch.float16:
            detail += f" {devices.FP16_ADVICE}"
        return Ending(Result(outcome="failed", cause="non_finite", detail=detail))

    def _generate(self, prompts: list[list[int]], shared: int = 0) -> list[list[int]]:
        if not prompts:
            return []
        width, device = max(map(len, prompts)), self.model.device
        # Near the end of the context, a longer neighbour would take room that a row has when alone.
        room = min(self.spec.answer_limit + 1, self.context - width)
        if room <= self.spec.answer_limit and min(map(len, prompts)) < width:
            return [self._generate([prompt])[0] for prompt in prompts]

        def padded(row: list[int], filler: int) -> list[int]:
            return row[:shared] + [filler] * (width - len(row)) + row[shared:]

        ids = torch.tensor([padded(prompt, self.renderer.end) for prompt in prompts], device=device)
        mask = torch.tensor([padded([1] * len(prompt), 0) for prompt in prompts], device=device)

        def past_limit(sofar: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            self.job.pulse()
            return torch.tensor([self._too_long(row) for row in sofar[:, width:].tolist()], device=device)

        out = self.model.generate(
            input_ids=ids,
            attention_mask=mask,
            max_new_tokens=room,
            stopping_criteria=[past_limit],
            **prefix.cached(self.model, ids, shared),
        )
        return out[:, width:].tolist()

    def _too_long(self, ids: list[int]) -> bool:
        # The first bytes of a character decode to a mark that may be longer than the character.
        return len(self.renderer.decode(ids).rstrip("\ufffd").encode()) > self.spec.answer_limit

    def _cut(self, ids: list[int]) -> tuple[str, bool, int]:
        """A row that passed the limit is padded with end tokens too, so its length tells the two apart."""
        end = next((position for position, token in enumerate(ids) if token in self.ends), None)
        own, limit = ids[:end], self.spec.answer_limit
        data = self.renderer.decode(own).encode()
        return data[:limit].decode(errors="ignore"), end is not None and len(data) <= limit, len(own)
