"""`sft`: the answers' tokens become likelier. The other objectives build on it."""

from nodeagent.engine.objectives.formulas import Loss
from nodeagent.engine.tokens.examples import TokenSequence
from nodeagent.engine.training import plan
from nodeagent.engine.training.data import Data
from nodeagent.engine.training.learner import Learner
from nodeagent.protocol.specs import TrainSpec
from nodeagent.protocol.tensors import Stored


class Supervised:
    is_planned = True  # a step's sequences are known beforehand

    def __init__(self, learner: Learner, spec: TrainSpec, train: Data, validation: Data) -> None:
        self.learner, self.spec, self.train, self.validation = learner, spec, train, validation
        self.job, self.recipe, self.progress = learner.job, spec.recipe, learner.progress

    def begin(self) -> None:
        """Before an attempt's first step."""

    def indices(self, step: int) -> list[int]:
        return plan.batch(len(self.train), self.recipe, step)

    def sequences(self, step: int) -> list[TokenSequence]:
        return self.train.sequences(self.indices(step))

    def loss(self, step: int) -> Loss:
        """It may depend on the step, the seed and the weights, and on nothing else."""
        return Loss(self.sequences(step))

    def validate(self) -> float:
        """Less is better."""
        return self.learner.measure(Loss(self.validation.sequences()))

    def describe(self, validated: float) -> str:
        return f"loss {validated:.4f}"

    def tensors(self) -> Stored:
        """For the checkpoint."""
        return {}

    def restore(self, tensors: Stored) -> None:
        pass

    def end(self) -> None:
        """After the last step."""
