"""A `train` job's loop, from its next step to the packed adapter."""

import math
from functools import partial

from nodeagent.engine import devices, precision
from nodeagent.engine.job import Ending, Job
from nodeagent.engine.tokens.examples import TokenSequence
from nodeagent.engine.training import schedule
from nodeagent.engine.training.ranks import Ranks
from nodeagent.engine.training.reporting import Reporter
from nodeagent.engine.training.setup import Setup
from nodeagent.protocol import adapter, checkpoint
from nodeagent.protocol.events import Activity, Validation
from nodeagent.protocol.messages import Result
from nodeagent.protocol.specs import (
    ADAPTER,
    PAUSED,
    TrainSpec,
)

NON_FINITE_STEPS = 5
PROBE_TOKENS = 16


def train(job: Job, spec: TrainSpec) -> Result:
    with Ranks(job) as ranks:
        return Training(Setup(job, spec, ranks)).run()


class Training:
    def __init__(self, setup: Setup) -> None:
        self.setup, self.job, self.spec, self.header = setup, setup.job, setup.spec, setup.header
        self.learner, self.objective, self.progress = setup.learner, setup.objective, setup.progress
        held_back = len(setup.validation.sequences())
        self.schedule = schedule.choose(setup.recipe, self.progress, len(setup.train), held_back)
        self.reporter = Reporter(setup, held_back, self.schedule.interval)
        self.bad_steps = 0

    def run(self) -> Result:
        job, progress = self.job, self.progress
        job.phase(Activity.TRAINING)
        self.objective.begin()
        saved_step = progress.step
        while progress.step < self._last_step:
            if cause := job.stop_cause():
                if progress.step > saved_step:
                    self._save()
                return Result(outcome="snapshot", cause=cause)
            self._step()
            due = progress.step % self.schedule.interval == 0 or progress.step == progress.steps
            if self.setup.validation and due:
                self._validate()
            if job.checkpoint_due() and progress.step < self._last_step:
                self._save()
                saved_step = progress.step
        if self.bad_steps == progress.step or (progress.best_step is None and not self._weights_work()):
            raise self._diverged()
        return self._pause() if self.spec.pause_at else self._finish()

    def _step(self) -> None:
        self.reporter.begin_step()
        step = self.progress.step + 1
        loss, lr = self.objective.loss(step), self.schedule.rate(step)
        found, norm = self.learner.step(loss, lr, self.reporter.passed)
        self.progress.step = step
        self.reporter.end_step(loss.sequences)
        self.job.log(self.schedule.stepped(self.reporter.affordable(self.schedule.longest)))
        self.reporter.report(found, norm, lr)

        self.bad_steps = 0 if math.isfinite(found["loss"] + norm) else self.bad_steps + 1
        if self.bad_steps:
            self.job.log(f"Step {step:,} is skipped: its loss or gradient is not finite.")
        if self.bad_steps >= NON_FINITE_STEPS:
            raise self._diverged()

    def _validate(self) -> None:
        progress = self.progress
        loss = self.objective.validate()
        found = self.objective.describe(loss)
        best = loss < (math.inf if progress.best_loss is None else progress.best_loss)
        if best:
            progress.best_step, progress.best_loss = progress.step, loss
            self.learner.keep_as_best()
        self.job.emit(
            Validation(
                step=progress.step,
                loss=loss,
                best_step=progress.best_step,
                best_loss=progress.best_loss,
                text=f"Validation {found} at step {progress.step:,}{', the best yet' * best}.",
            )
        )
        self.job.log(self.schedule.validated(loss))

    def _save(self) -> None:
        # Weights that give no finite loss must not displace the last good ones.
        if not self.bad_steps and self._weights_work():
            self.job.save_checkpoint(
                self.progress.step, checkpoint.write(self.header, self.setup.tensors()).pieces
            )

    @property
    def _last_step(self) -> int:
        return min(self.progress.steps, self.spec.pause_at or self.progress.steps)

    def _pause(self) -> Result:
        """Its validation leaves no trace in the checkpoint, so that pausing does not change the round."""
        job, progress = self.job, self.progress
        losses = [progress.best_loss, self.objective.validate() if self.setup.validation else None]
        job.emit(Validation(step=progress.step, loss=losses[1]))
        job.write(job.folder.outputs / PAUSED, checkpoint.write(self.header, self.setup.tensors()).pieces)
        lowest = min((each for each in losses if each is not None and math.isfinite(each)), default=None)
        summary = {
            "step": progress.step,
            "revision": self.header.identity.revision,
            "validation_loss": lowest,
        }
        return Result(outcome="done", outputs=[PAUSED], summary=summary)

    def _finish(self) -> Result:
        job, progress = self.job, self.progress
        self.objective.end()
        job.phase(Activity.SAVING)
        job.write(job.folder.outputs / ADAPTER, partial(adapter.stream, self.header, self.setup.tensors()))
        kept = adapter.kept_step(self.header)
        why = ", the best in validation" if progress.best_step else ""
        job.log(f"Kept the adapter from step {kept:,}{why}.")
        summary = {"step": kept, "revision": self.header.identity.revision}
        summary |= precision.summary(self.learner.model)
        summary["habits"] = self.header.habits and self.header.habits.model_dump()
        return Result(outcome="done", outputs=[ADAPTER], summary=summary)

    def _weights_work(self) -> bool:
        """A step's loss speaks for the weights before it, so the step that ruins them looks healthy."""
        ids = self.setup.train.examples[0][0].ids[:PROBE_TOKENS].tolist()
        return math.isfinite(self.learner.nats([TokenSequence.of(ids[:1], ids[1:])])[0])

    def _diverged(self) -> Ending:
        detail = (
            f"The loss or its gradient is no longer finite at step {self.progress.step:,}. "
            "Start a round with a lower learning rate."
        )
        if self.learner.in_fp16:
            detail += f" {devices.FP16_ADVICE}"
        return Ending(Result(outcome="failed", cause="non_finite", detail=detail))
