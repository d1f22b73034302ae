"""All that a round needs before its next step: the student, the data, and the state from its checkpoint."""

import re
from typing import Any

from safetensors import SafetensorError

from nodeagent.engine import arithmetic, devices, memory
from nodeagent.engine.job import Job
from nodeagent.engine.losses import prefix_tree
from nodeagent.engine.models import fetching, lora, methods, students
from nodeagent.engine.objectives.preferences import Pairs, Ratings
from nodeagent.engine.objectives.rewards import Rewards
from nodeagent.engine.objectives.supervised import Supervised
from nodeagent.engine.tokens import rendering
from nodeagent.engine.tokens.examples import Encoder
from nodeagent.engine.training.data import Data
from nodeagent.engine.training.learner import Learner
from nodeagent.engine.training.ranks import Ranks
from nodeagent.protocol import checkpoint, habits
from nodeagent.protocol.checkpoint import Header, Identity, Progress
from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.specs import (
    TRAIN_ROWS,
    VALIDATION_ROWS,
    WHOLE_MODEL,
    Student,
    TrainSpec,
)
from nodeagent.protocol.tensors import Lazy, Stored

OBJECTIVES = {"sft": Supervised, "dpo": Pairs, "kto": Ratings, "reward": Rewards}


class Setup:
    def __init__(self, job: Job, spec: TrainSpec, ranks: Ranks | None = None) -> None:
        self.job, self.spec, self.recipe = job, spec, spec.recipe
        self.device, ranks = devices.claim(job.task.device), ranks or Ranks(job)
        saved, tensors = newest_checkpoint(job)
        student = pinned(spec.student, saved.identity if saved else None)
        folder, revision = fetching.locate(job, student, weights=spec.recipe.method != "scratch")
        renderer = rendering.for_student(
            folder, saved.habits if saved else None, spec.recipe.thinking, bool(saved)
        )
        identity = self._identity(revision, renderer)
        if saved:
            identity.require(saved.identity)

        trained = set(checkpoint.section(tensors, "adapter"))
        earlier = saved.progress.arithmetic if saved and saved.progress.hardware == "cpu" else None
        so_far = methods.SoFar(saved.adapter_config, trained, earlier) if saved else None
        ranks.load(folder, revision, spec.recipe.precision, so_far)
        model = methods.trainable(job, folder, revision, self.device, spec.recipe, so_far)
        whole = spec.recipe.method in WHOLE_MODEL
        if renderer.has_tokenizer and not (whole or saved):
            renderer = able_to_stop(model, renderer)
        self._read_data(renderer, model)
        self.files = methods.model_files(folder, model) if whole else {}
        config = {} if whole else lora.saved_config(model, Student(id=student.id, revision=revision))

        steps = spec.recipe.steps(len(self.train))
        self.progress = saved.progress if saved else Progress(steps=steps, pass_tokens=0)
        self.progress.arithmetic = arithmetic.of(model)
        self.header = Header(identity=identity, progress=self.progress, adapter_config=config)
        if renderer.has_tokenizer and not renderer.habits.verbatim:
            self.header.habits = renderer.habits
        self.learner = Learner(job, model, spec.recipe, self.progress, ranks)
        self.objective = OBJECTIVES[spec.recipe.objective](self.learner, spec, self.train, self.validation)
        self._size_passes(model)
        if saved:
            self.learner.restore(tensors)
            self.objective.restore(checkpoint.section(tensors, "objective"))
            job.log(f"Continuing from the checkpoint at step {self.progress.step:,}.")
        ranks.join(model)
        # The weights, their two moments, and the best weights in the checkpoint and beside it.
        size = sum(each.nbytes for each in self.learner.weights.values())
        job.reserve(5 * size + sum(map(len, self.files.values())))

    def _identity(self, revision: str, renderer: rendering.Renderer) -> Identity:
        return Identity(
            student=self.spec.student.id,
            revision=revision,
            data=fetching.digest(self.job.folder.inputs.iterdir()),
            tokenizer=renderer.tokenizer_hash,
            template=renderer.template_hash,
            system_prompt=self.spec.system,
            recipe=self.recipe,
        )

    def _read_data(self, renderer: rendering.Renderer, model: Any) -> None:
        job, length = self.job, min(self.recipe.max_length, students.context_length(model))
        vocabulary = model.get_input_embeddings().num_embeddings
        how = renderer, self.spec.system, length, vocabulary, self.recipe.objective != "sft"
        encoder, validator = Encoder(*how), Encoder(*how)
        self.train = Data(job, job.folder.inputs / TRAIN_ROWS, encoder)
        encoder.require_most()
        self.validation = Data(job, job.folder.inputs / VALIDATION_ROWS, validator)
        preview = encoder.preview(self.train.examples)
        preview.text = (
            f"{len(self.train):,} examples have {preview.tokens:,} tokens, "
            f"of which {preview.trained_tokens:,} carry loss."
        )
        job.emit(preview)
        if renderer.is_plain:
            job.log("The student has no chat template, so conversations use the plain format.")
        for note in (
            habits.describe(renderer.habits) + encoder.notes("rows") + validator.notes("validation rows")
        ):
            job.log(note)

    def _size_passes(self, model: Any) -> None:
        """On the same hardware a checkpoint's passes stay, since other passes would round differently."""
        progress, learner = self.progress, self.learner
        longest = self.train.encoder.longest
        own = longest - (prefix_tree.trunk(self.objective.sequences(1)) if learner.fast else 0)
        learner.smallest_pass = max(learner.smallest_pass, own)  # a pass holds at least one whole row
        if progress.hardware != devices.name(self.device):
            progress.hardware, progress.recompute, progress.memory_setbacks = (
                devices.name(self.device),
                False,
                0,
            )
            progress.pass_tokens = memory.pass_tokens(model, longest)
        for _ in range(progress.memory_setbacks, self.job.task.memory_setbacks):
            learner.economise()
        progress.memory_setbacks = self.job.task.memory_setbacks

    def tensors(self) -> Stored:
        own = {"files": self.files, "objective": self.objective.tensors()}
        named = {f"{part}/{name}": data for part, group in own.items() for name, data in group.items()}
        return self.learner.tensors() | named


def able_to_stop(model: Any, renderer: rendering.Renderer) -> rendering.Renderer:
    """A base model's template may end answers with a token that only its instruct version has learned."""
    if not students.cannot_say(model, renderer.end):
        return renderer
    for name in renderer.habits.stops:
        if not students.cannot_say(model, renderer.token(name)):
            return renderer.having(renderer.habits.model_copy(update={"learned_end": name}))
    raise Refusal(
        f"The student's template ends answers with {renderer.habits.end}, a token that the student never "
        "learned, and it has no other. An adapter could not learn to stop. Use the student's instruct "
        "version, or the method full."
    )


def pinned(student: Student, saved: Identity | None) -> Student:
    """A student that the hub could not pin is pinned by the first machine, through its checkpoint."""
    if saved and saved.student == student.id and not re.fullmatch("[0-9a-f]{40,}", student.revision):
        return Student(id=student.id, revision=saved.revision)
    return student


def newest_checkpoint(job: Job) -> tuple[Header | None, dict[str, Lazy]]:
    if not (steps := job.folder.saved_steps()):
        return None, {}
    try:
        return checkpoint.load(job.folder.checkpoint(steps[-1]))
    except (SafetensorError, ValueError, TypeError, KeyError) as error:
        raise job.damaged_checkpoint(steps[-1]) from error
