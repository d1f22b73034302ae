"""An `exam` job: a model answers every row, greedily. The hub does the scoring."""

import time
from dataclasses import dataclass
from typing import Any

import torch
from jinja2 import TemplateError
from transformers import GenerationConfig

from nodeagent.engine import devices, lora, plan, students
from nodeagent.engine.examples import Encoder, Sequence, histories, windows
from nodeagent.engine.job import Job
from nodeagent.engine.loss import token_losses
from nodeagent.engine.rendering import Renderer
from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.messages import Result
from nodeagent.protocol.rows import ExamRow, load_lines, with_system
from nodeagent.protocol.specs import ADAPTER, ANSWERS, EXAM_ROWS, Answer, ExamSpec

TEXT_WINDOW = 1024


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
        model = lora.attach_saved(model, job.folder.inputs / ADAPTER).merge_and_unload()
    sitter = Sitter(job, model, renderer, spec)
    with (job.folder.inputs / EXAM_ROWS).open("rb") as file:
        questions = [sitter.question(index, row) for index, row in enumerate(load_lines(file))]

    answers = saved_answers(job)
    job.phase("Answering", len(answers), len(questions), "rows")
    budget = 2 * devices.pass_tokens(device) >> job.task.memory_setbacks
    waiting = [question for question in questions if question.row not in answers]
    began = time.monotonic()
    for group in plan.passes(waiting, len, budget):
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
    answers = map(Answer.model_validate_json, job.folder.checkpoint(steps[-1]).read_bytes().splitlines())
    job.log(f"Continuing after {steps[-1]:,} answers.")
    return {answer.row: answer for answer in answers}


class Sitter:
    def __init__(self, job: Job, model: Any, renderer: Renderer, spec: ExamSpec) -> None:
        self.job, self.model, self.renderer, self.spec = job, model.eval(), renderer, spec
        self.context = students.context_length(model)
        self.encoder = Encoder(renderer, "", self.context, model.get_input_embeddings().num_embeddings)
        self.ends = sorted({renderer.end, renderer.eos})
        # A student's own settings may sample, or penalise repeats.
        model.generation_config = GenerationConfig(
            do_sample=False, eos_token_id=self.ends, pad_token_id=renderer.end
        )

    def question(self, index: int, row: ExamRow) -> Question:
        if "messages" not in row:
            ids = self.encoder.raw_ids(
                {"text": row["text"]} if "text" in row else {"input_ids": row["input_ids"]}
            )
            return Question(index, [], windows(ids, min(TEXT_WINDOW, self.context)))
        for history in histories(with_system(row["messages"], self.spec.system)):
            try:
                prompt, reference = self.renderer.turn(history, row["references"][0], row.get("tools"))
            except TemplateError as error:
                raise Refusal(f"The student's template refuses exam row {index + 1}: {error}") from error
            if len(prompt) + len(reference) <= self.context:
                return Question(index, prompt, [Sequence.of(prompt, reference)])
        self.job.log(f"Row {index + 1} is longer than the student's context, and counts as unanswered.")
        return Question(index, [], [])

    @torch.inference_mode()
    def answer(self, questions: list[Question]) -> list[Answer]:
        answers = {q.row: Answer(row=q.row, stopped=bool(q.reference)) for q in questions}
        asked = [question for question in questions if question.prompt]
        for question, ids in zip(asked, self._generate([q.prompt for q in asked]), strict=True):
            answer = answers[question.row]
            answer.text, answer.stopped, answer.tokens = self._cut(ids)
        self._weigh(questions, answers)
        return list(answers.values())

    def _weigh(self, questions: list[Question], answers: dict[int, Answer]) -> None:
        parts = [(answers[q.row], sequence) for q in questions for sequence in q.reference]
        for group in plan.passes(parts, lambda part: len(part[1]), devices.pass_tokens(self.model.device)):
            counts = [int(sequence.trained.sum()) for _, sequence in group]
            losses = token_losses(self.model, [sequence for _, sequence in group]).split(counts)
            for (answer, _), loss in zip(group, losses, strict=True):
                answer.nats = (answer.nats or 0) + loss.sum().item()
                answer.reference_tokens += len(loss)
            self.job.pulse()

    def _generate(self, prompts: list[list[int]]) -> list[list[int]]:
        if not prompts:
            return []
        width, device = max(map(len, prompts)), self.model.device
        # Near the end of the context, a longer neighbour would take room that a row has when alone.
        room = min(self.spec.answer_limit + 1, self.context - width)
        if room <= self.spec.answer_limit and min(map(len, prompts)) < width:
            return [self._generate([prompt])[0] for prompt in prompts]
        ids = torch.tensor([[self.renderer.end] * (width - len(p)) + p for p in prompts], device=device)
        mask = torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts], device=device)

        def past_limit(sofar: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            self.job.pulse()
            return torch.tensor([self._too_long(row) for row in sofar[:, width:].tolist()], device=device)

        out = self.model.generate(
            input_ids=ids, attention_mask=mask, max_new_tokens=room, stopping_criteria=[past_limit]
        )
        return out[:, width:].tolist()

    def _too_long(self, ids: list[int]) -> bool:
        return len(self.renderer.decode(ids).encode()) > self.spec.answer_limit

    def _cut(self, ids: list[int]) -> tuple[str, bool, int]:
        """A row that passed the limit is padded with end tokens too, so its length tells the two apart."""
        end = next((position for position, token in enumerate(ids) if token in self.ends), None)
        own = ids[:end]
        return self.renderer.decode(own), end is not None and not self._too_long(own), len(own)
