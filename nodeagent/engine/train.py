"""A `train` job, from the student's files to the packed adapter."""

import math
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
OVERFLOW_STEPS = 30  # fp16 finds its loss scale by overflowing, once for each halving
LOG_SECONDS = 2


class Training:
    def __init__(self, job: Job, spec: TrainSpec) -> None:
        self.job, self.spec, self.recipe = job, spec, spec.recipe
        self.device = devices.claim(job.task.device)
        saved = newest_checkpoint(job)
        # A student that the hub could not pin is pinned by the first machine, through its checkpoint.
        pinned = saved[0].identity.revision if saved else spec.student.revision
        folder, revision = students.locate(job, Student(id=spec.student.id, revision=pinned))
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
        torch.manual_seed(spec.recipe.seed)
        start = job.folder.inputs / ADAPTER
        model = lora.attach_saved(model, start) if start.exists() else lora.attach(model, spec.recipe.rank)

        steps = plan.total_steps(len(self.examples), spec.recipe)
        fresh = Progress(steps=steps, pass_tokens=devices.pass_tokens(self.device))
        self.progress = saved[0].progress if saved else fresh
        config = lora.saved_config(model, Student(id=spec.student.id, revision=revision))
        self.header = Header(identity=identity, progress=self.progress, adapter_config=config)
        self.learner = Learner(job, model, self.progress)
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
        self.validation = [s for example in read(job.folder.inputs / VALIDATION_ROWS)[1] for s in example]
        preview = encoder.preview(self.examples)
        preview.text = (
            f"{len(self.examples):,} examples have {preview.tokens:,} tokens, "
            f"of which {preview.trained_tokens:,} carry loss."
        )
        job.emit(preview)
        if renderer.is_plain:
            job.log("The student has no chat template, so conversations use the plain format.")
        if encoder.shortened:
            job.log(f"{encoder.shortened:,} rows lost turns to fit in {length:,} tokens.")
        for reason, count in encoder.dropped.items():
            job.log(f"{count:,} rows are left out, because {reason}.")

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
        if self.bad_steps and progress.best_step is None:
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
        overflow = self.learner.scaler.is_enabled() and math.isfinite(loss)
        if self.bad_steps >= (OVERFLOW_STEPS if overflow else NON_FINITE_STEPS):
            raise self._diverged()

    def _diverged(self) -> Ending:
        detail = (
            f"The loss was not finite for {self.bad_steps} steps in a row, to step {self.progress.step:,}. "
            "Start a round with a lower learning rate."
        )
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
                f"step {step:,}/{steps:,}  loss {loss:.4f}  lr {lr:.2e}  grad norm {norm:.2f}  "
                f"{event.tokens_per_second:,.0f} tokens/s"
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
        if not self.bad_steps:  # weights that give no finite loss must not displace the last good ones
            tensors = self.learner.tensors()
            self.job.save_checkpoint(self.progress.step, checkpoint.dump(self.header, tensors))


def newest_checkpoint(job: Job) -> tuple[Header, Tensors] | None:
    if not (steps := job.folder.saved_steps()):
        return None
    path = job.folder.checkpoint(steps[-1])
    try:
        return checkpoint.load(path)
    except (SafetensorError, ValueError) as error:
        path.unlink()
        detail = f"The checkpoint at step {steps[-1]:,} cannot be read."
        raise Ending(
            Result(outcome="crashed", cause="checkpoint", detail=detail, damaged_step=steps[-1])
        ) from error
