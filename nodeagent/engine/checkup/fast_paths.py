"""Compares the fast paths with the plain ones, through the objects that rounds and sittings use."""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from nodeagent.engine import devices, precision
from nodeagent.engine.checkup import workload
from nodeagent.engine.decoding.fast import FastDecoder
from nodeagent.engine.decoding.plain import PlainDecoder
from nodeagent.engine.exams.exam import Sitter
from nodeagent.engine.exams.questions import Question
from nodeagent.engine.exams.sitting import Sitting
from nodeagent.engine.job import Job
from nodeagent.engine.losses import check
from nodeagent.engine.losses.plain import token_losses
from nodeagent.engine.models import fetching, layers, students
from nodeagent.engine.objectives.formulas import Loss
from nodeagent.engine.tokens import rendering
from nodeagent.engine.tokens.examples import TokenSequence
from nodeagent.engine.training.learner import Learner
from nodeagent.engine.training.setup import Setup
from nodeagent.protocol import families, units
from nodeagent.protocol.checking import CheckSpec, Verdict
from nodeagent.protocol.messages import Result
from nodeagent.protocol.specs import Answer

FIRST_RATE = 2e-4
TIE = 4  # times the tolerance, in nats. In bf16, neighbouring logits of a usual size are 0.125 apart


def found(model: Any, verdict: Verdict, detail: str, **facts: str) -> Result:
    facts = devices.describe(model.device) | facts
    summary = {"verdict": verdict, "detail": detail, "facts": facts}
    return Result(outcome="done", summary=summary | precision.summary(model))


def declined(model: Any, reason: str) -> Result:
    """The engine takes the plain path whenever its own probe objects. That keeps a round right, and would
    hide a fault in a family that is known to suit the fast one."""
    family = families.of(model.config.model_type)
    if family and family.fast and not layers.objection(model):
        return found(model, "differs", f"The fast path should suit {family.name}, and was given up. {reason}")
    return found(model, "skipped", f"This student takes the plain path by design. {reason}")


def tolerance(model: Any) -> float:
    """Taken before the plain path runs, which may be the first to overflow and so widen the model."""
    return check.TOLERANCE[precision.of(model)]


class Gradient(NamedTuple):
    loss: float
    parts: dict[str, torch.Tensor]
    seconds: float

    def of(self, matrix: str) -> list[torch.Tensor]:
        return [part for name, part in self.parts.items() if matrix in name]


def gradient(learner: Learner, sequences: list[TokenSequence], fast: bool) -> Gradient:
    """A step at a rate of zero, with its loss scale and its passes."""
    learner.fast, began = fast, time.monotonic()
    measures, norm = learner.step(Loss(sequences), 0.0)
    loss, seconds = measures["loss"], time.monotonic() - began
    if not (math.isfinite(loss) and 0 < norm < math.inf):
        path = "fast" if fast else "padded"
        raise FloatingPointError(f"The {path} path's loss is {loss}, and its gradient's norm is {norm}.")
    clipped = {
        name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in learner.parameters.items()
    }
    factor = norm / torch.nn.utils.get_total_norm(clipped.values()).item()
    return Gradient(loss, {name: each.float().cpu() * factor for name, each in clipped.items()}, seconds)


def gradients(job: Job, spec: CheckSpec) -> Result:
    setup = Setup(job, workload.training(spec))
    learner, model = setup.learner, setup.learner.model
    if not learner.fast:
        return declined(model, f"The engine's reason: {check.objection(model)}.")
    sequences = setup.train.sequences(range(workload.ROWS))
    learner.step(Loss(sequences), FIRST_RATE)  # until LoRA's B has left zero, its A has no gradient
    fast, allowed = gradient(learner, sequences, True), tolerance(model)
    plain = gradient(learner, sequences, False)
    losses = abs(fast.loss / plain.loss - 1)
    # Apart, since A's gradient is still far smaller than B's, and could be all wrong within the tolerance.
    parts = max(check.relative(fast.of(matrix), plain.of(matrix)) for matrix in ("lora_A", "lora_B"))
    facts = {"Fast path": f"{plain.seconds / fast.seconds:.1f} times as fast as the padded batch"}
    if torch.are_deterministic_algorithms_enabled():
        with devices.deterministic(False):
            free = min(gradient(learner, sequences, True).seconds for _ in range(2))
        facts["Determinism"] = f"a step takes {fast.seconds / free:.2f} times as long as without"
    detail = (
        f"Over {sum(map(len, sequences)):,} tokens, the loss is within {losses:.1e} of the padded batch's, "
        f"and the gradient within {parts:.1e}; {allowed:.1e} is allowed."
    )
    return found(model, "agrees" if max(losses, parts) <= allowed else "differs", detail, **facts)


class Recorded(Sitting):
    said: dict[int, list[int]]

    def cut(self, question: Question, ids: list[int]) -> Answer:
        self.said[question.row] = ids
        return super().cut(question, ids)


class Sat(NamedTuple):
    said: dict[int, list[int]]
    nats: torch.Tensor
    seconds: float


def sat(sitter: Sitter, sitting: Recorded) -> Sat:
    sitting.said, began = {}, time.monotonic()
    answers = sitter.answer(sitting.questions)
    return Sat(sitting.said, torch.tensor([each.nats or 0.0 for each in answers]), time.monotonic() - began)


def decoder(job: Job, spec: CheckSpec) -> Result:
    device, exam = devices.claim(job.task.device), workload.exam(spec)
    folder, revision = fetching.locate(job, spec.student)
    renderer = rendering.for_model(folder, None, exam.thinking)
    model = students.ready(job, folder, revision, device, None, exam.method, exam.precision)
    vocabulary = model.get_input_embeddings().num_embeddings
    sitting = Recorded(job, exam, renderer, students.context_length(model), vocabulary)
    sitter = Sitter(model, sitting)
    sitter.groups(sitting.questions)
    fast, allowed = sat(sitter, sitting), tolerance(model)
    peak = units.mib(devices.peak_memory_mib(device))
    speed = f"{len(sitting.questions) / fast.seconds:,.1f} rows a second, peak memory {peak}"
    if not isinstance(sitter.decoder, FastDecoder):
        result = declined(model, "The notes have the engine's reason.")
        result.summary["facts"]["Sitting"] = speed
        return result

    sitter.decoder = PlainDecoder(model, sitter.decoder.pass_tokens, sitting.pulse)
    plain = sat(sitter, sitting)
    asked = [question for question in sitting.questions if question.prompt]
    gaps = [gap(model, sitting.is_over, each, fast.said[each.row], plain.said[each.row]) for each in asked]
    parted = [each for each in gaps if each is not None]
    widest = max(parted, default=0.0)
    error = check.relative([fast.nats], [plain.nats])
    detail = (
        f"{gaps.count(None)} of {len(asked)} answers are those of generate. "
        + f"The others part at tokens within {widest:.2g} nats; {TIE * allowed:.2g} is a tie. " * bool(parted)
        + f"The references' losses are within {error:.1e}; {allowed:.1e} is allowed."
    )
    agrees = asked and all(each <= TIE * allowed for each in parted) and error <= allowed
    speed += f", {plain.seconds / fast.seconds:.1f} times as fast as generate"
    return found(model, "agrees" if agrees else "differs", detail, Sitting=speed)


@torch.inference_mode()
def gap(
    model: Any,
    is_over: Callable[[Question, list[int]], bool],
    question: Question,
    fast: list[int],
    plain: list[int],
) -> float | None:
    """By how many nats the model prefers one answer's token where the two part, if they do."""
    for place, tokens in enumerate(zip(fast, plain, strict=False)):
        if tokens[0] != tokens[1]:
            rivals = [TokenSequence.of(question.prompt + fast[:place], [token]) for token in tokens]
            return abs(token_losses(model, rivals).diff().item())
    return None if len(fast) <= len(plain) and is_over(question, fast) else math.inf
