"""A `train` job, from the student's files to the packed adapter."""

import math
import re
import time
from pathlib import Path

import torch
from safetensors import SafetensorError

from nodeagent.engine import devices, lora, plan, students
from nodeagent.engine.examples import Encoder, Sequence
from nodeagent.engine.job import Ending, Job
from nodeagent.engine.learner import Learner
from nodeagent.engine.pace import Pace
from nodeagent.engine.rendering import Renderer
from nodeagent.protocol import adapter, checkpoint
from nodeagent.protocol.checkpoint import Header, Identity, Progress, Tensors
from nodeagent.protocol.events import Step, Validation
from nodeagent.protocol.messages import Result
from nodeagent.protocol.rows import load_lines
from nodeagent.protocol.specs import ADAPTER, TRAIN_ROWS, VALIDATION_ROWS, Student, TrainSpec

NON_FINITE_STEPS = 5
PROBE_TOKENS = 16
LOG_SECONDS = 2


def train(job: Job, spec: TrainSpec) -> Result:
    return Training(job, spec).run()


class Training:
    def __init__(self, job: Job, spec: TrainSpec) -> None:
        self.job, self.spec, self.recipe = job, spec, spec.recipe
        self.device = devices.claim(job.task.device)
        saved = newest_checkpoint(job)
        folder, revision = students.locate(job, pinned(spec.student, saved[0].identity if saved else None))
        renderer = Renderer(folder)
        identity = Identity(
            student=spec.student.id,
            revision=revision,
            data=students.digest(job.folder.inputs.iterdir()),
            tokenizer=renderer.tokenizer_hash,
            template=renderer.template_hash,
            system_prompt=spec.system,
            recipe=spec.recipe,
        )
        if saved:
            identity.require(saved[0].identity)

        model = students.load(job, folder, revision, self.device)
        length = min(spec.recipe.max_length, students.context_length(model))
        self._read_data(renderer, length, model.get_input_embeddings().num_embeddings)
        if students.cannot_say(model, renderer.end):
            job.log(
                f"The student's template ends answers with {renderer.decode([renderer.end])}, a token that "
                "the student never learned, so it may not learn to stop. Prefer its instruct version."
            )
        torch.manual_seed(spec.recipe.seed)
        start = job.folder.inputs / ADAPTER
        model = lora.attach_saved(model, start) if start.exists() else lora.attach(model, spec.recipe.rank)

        steps = plan.total_steps(len(self.examples), spec.recipe)
        fresh = Progress(steps=steps, pass_tokens=devices.pass_tokens(self.device))
        self.progress = saved[0].progress if saved else fresh
        config = lora.saved_config(model, Student(id=spec.student.id, revision=revision))
        self.header = Header(identity=identity, progress=self.progress, adapter_config=config)
        longest = max(len(s) for sequences in (*self.examples, self.validation) for s in sequences)
        self.learner = Learner(job, model, self.progress, longest)
        if saved:
            self.learner.restore(saved[1])
            job.log(f"Continuing from the checkpoint at step {self.progress.step:,}.")
        for _ in range(self.progress.memory_setbacks, job.task.memory_setbacks):
            self.learner.economise()
        self.progress.memory_setbacks = job.task.memory_setbacks
        job.reserve(4 * sum(p.nbytes for p in self.learner.parameters.values()))

        self.interval = plan.validation_interval(len(self.examples), len(self.validation), spec.recipe)
        self.pace = Pace()
        self.setup_seconds = time.monotonic() - job.started
        self.logged_at = -math.inf
        self.bad_steps = 0

    def _read_data(self, renderer: Renderer, length: int, vocabulary: int) -> None:
        def read(path: Path) -> tuple[Encoder, list[list[Sequence]]]:
            encoder, size = Encoder(renderer, self.spec.system, length, vocabulary), path.stat().st_size
            with path.open("rb") as file:
                rows = load_lines(file)
                return encoder, encoder.encode(
                    rows, lambda: job.phase("Tokenising", file.tell(), size, "bytes")
                )

        job = self.job
        encoder, self.examples = read(job.folder.inputs / TRAIN_ROWS)
        encoder.require_most()
        validator, held_back = read(job.folder.inputs / VALIDATION_ROWS)
        self.validation = [sequence for example in held_back for sequence in example]
        preview = encoder.preview(self.examples)
        preview.text = (
            f"{len(self.examples):,} examples have {preview.tokens:,} tokens, "
            f"of which {preview.trained_tokens:,} carry loss."
        )
        job.emit(preview)
        if renderer.is_plain:
            job.log("The student has no chat template, so conversations use the plain format.")
        for note in encoder.notes("rows") + validator.notes("validation rows"):
            job.log(note)

    def run(self) -> Result:
        job, progress = self.job, self.progress
        job.phase("Training")
        saved_step = progress.step
        while progress.step < progress.steps:
            if cause := job.stop_cause():
                if progress.step > saved_step:
                    self._save()
                return Result(outcome="snapshot", cause=cause)
            self._step()
            if self.validation and (progress.step % self.interval == 0 or progress.step == progress.steps):
                self._validate()
            if job.checkpoint_due() and progress.step < progress.steps:
                self._save()
                saved_step = progress.step
        if self.bad_steps == progress.step or (progress.best_step is None and not self._weights_work()):
            raise self._diverged()
        job.phase("Saving the adapter")
        job.write(job.folder.outputs / ADAPTER, adapter.pack(self.header, self.learner.tensors()))
        kept = adapter.kept_step(self.header)
        why = ", the best in validation" if progress.best_step else ""
        job.log(f"Kept the adapter from step {kept:,}{why}.")
        summary = {"step": kept, "revision": self.header.identity.revision}
        return Result(outcome="done", outputs=[ADAPTER], summary=summary)

    def _step(self) -> None:
        progress, began = self.progress, time.monotonic()
        step = progress.step + 1
        sequences = [
            s for index in plan.batch(len(self.examples), self.recipe, step) for s in self.examples[index]
        ]
        lr = plan.learning_rate(self.recipe.lr, step, progress.steps)
        loss, norm = self.learner.step(sequences, lr)
        progress.step = step
        self.pace.add(time.monotonic() - began, sum(map(len, sequences)))
        self._fit()
        self._report(loss, norm, lr)

        self.bad_steps = 0 if math.isfinite(loss + norm) else self.bad_steps + 1
        if self.bad_steps:
            self.job.log(f"Step {step:,} is skipped: its loss or gradient is not finite.")
        if self.bad_steps >= NON_FINITE_STEPS:
            raise self._diverged()

    def _weights_work(self) -> bool:
        """A step's loss speaks for the weights before it, so the step that ruins them looks healthy."""
        ids = self.examples[0][0].ids[:PROBE_TOKENS].tolist()
        return math.isfinite(self.learner.measure([Sequence.of(ids[:1], ids[1:])]))

    def _diverged(self) -> Ending:
        detail = (
            f"The loss or its gradient is no longer finite at step {self.progress.step:,}. "
            "Start a round with a lower learning rate."
        )
        if self.learner.scaler.is_enabled():
            detail += f" {devices.FP16_ADVICE}"
        return Ending(Result(outcome="failed", cause="non_finite", detail=detail))

    @property
    def _overhead(self) -> float:
        """Validation's cost beside training's; a forward pass is under half of a step."""
        return len(self.validation) / self.recipe.batch_size / 2 / self.interval

    def _fit(self) -> None:
        progress, deadline = self.progress, self.job.task.deadline
        if not self.spec.fit or deadline is None:
            return
        # The last validation and the two sittings come out of the same time.
        later_rows = len(self.validation) / 2 + 2 * self.spec.exam_rows
        later = later_rows * self.pace.step_seconds / self.recipe.batch_size
        later += 2 * self.setup_seconds if self.spec.exam_rows else 0
        steps = self.pace.fit(progress.step, progress.steps, deadline - time.time() - later, self._overhead)
        if steps < progress.steps:
            self.job.log(
                f"Shortened the schedule from {progress.steps:,} to {steps:,} steps, to end in time."
            )
            progress.steps = steps

    def _report(self, loss: float, norm: float, lr: float) -> None:
        step, steps = self.progress.step, self.progress.steps
        event = Step(
            step=step,
            steps=steps,
            loss=loss,
            epoch=step / plan.steps_per_epoch(len(self.examples), self.recipe),
            lr=lr,
            grad_norm=norm,
            tokens_per_second=self.pace.tokens_per_second,
            peak_memory_mib=devices.peak_memory_mib(self.device),
            seconds_left=(steps - step) * self.pace.step_seconds * (1 + self._overhead),
        )
        if time.monotonic() - self.logged_at >= LOG_SECONDS or step == steps:
            self.logged_at = time.monotonic()
            event.text = (
                f"step {step:,}/{steps:,}  loss {loss:.4f}  lr {lr:.1e}  grad {norm:.2f}  "
                f"{event.tokens_per_second:,.0f} tok/s"
            )
        self.job.emit(event)

    def _validate(self) -> None:
        progress = self.progress
        loss = self.learner.measure(self.validation)
        best = loss < (math.inf if progress.best_loss is None else progress.best_loss)
        if best:
            progress.best_step, progress.best_loss = progress.step, loss
            self.learner.best = lora.weights(self.learner.model)
        self.job.emit(
            Validation(
                step=progress.step,
                loss=loss,
                best_step=progress.best_step,
                best_loss=progress.best_loss,
                text=f"Validation loss {loss:.4f} at step {progress.step:,}{', the best yet' * best}.",
            )
        )

    def _save(self) -> None:
        # Weights that give no finite loss must not displace the last good ones.
        if not self.bad_steps and self._weights_work():
            tensors = self.learner.tensors()
            self.job.save_checkpoint(self.progress.step, checkpoint.dump(self.header, tensors))


def pinned(student: Student, saved: Identity | None) -> Student:
    """A student that the hub could not pin is pinned by the first machine, through its checkpoint."""
    if saved and saved.student == student.id and not re.fullmatch("[0-9a-f]{40,}", student.revision):
        return Student(id=student.id, revision=saved.revision)
    return student


def newest_checkpoint(job: Job) -> tuple[Header, Tensors] | None:
    if not (steps := job.folder.saved_steps()):
        return None
    try:
        return checkpoint.load(job.folder.checkpoint(steps[-1]))
    except (SafetensorError, ValueError, TypeError, KeyError) as error:
        raise job.damaged_checkpoint(steps[-1]) from error
