import pytest
import torch
from transformers import AutoModelForCausalLM

from nodeagent.engine import lora, prefix
from nodeagent.engine.exam import Sitter
from nodeagent.engine.examples import Sequence
from nodeagent.engine.job import Job
from nodeagent.engine.loss import token_losses
from nodeagent.engine.rendering import Renderer
from nodeagent.protocol.folder import JobFolder, Task
from nodeagent.protocol.specs import ExamSpec, Student
from tests.support.tiny import make_student

OPENING = list(range(10, 60))
ROWS = [Sequence.of(OPENING + [70 + n] * (n + 2), [5, 6, 7][: n + 1]) for n in range(4)]


@pytest.fixture(params=sorted(prefix.FAMILIES))
def student(request, tmp_path):
    return make_student(tmp_path / "student", request.param)


def test_sharing_gives_the_plain_ways_losses_and_gradients(student):
    model = lora.attach(AutoModelForCausalLM.from_pretrained(student), rank=4).eval()
    parameters = list(lora.parameters(model).values())
    for parameter in parameters:
        torch.nn.init.normal_(parameter, std=0.1)
    assert prefix.length(model, ROWS) == len(OPENING)
    losses = [token_losses(model, ROWS, shared) for shared in (0, len(OPENING))]
    plain, shared = (
        torch.cat([g.flatten() for g in torch.autograd.grad(each.sum(), parameters)]) for each in losses
    )
    assert torch.allclose(*losses, atol=1e-4)
    assert (plain - shared).norm() / plain.norm() < 1e-5


def test_a_sitting_that_shares_answers_as_one_row_at_a_time_does(student, tmp_path):
    spec = ExamSpec(student=Student(id=str(student)), system="A long system prompt. " * 3, answer_limit=12)
    JobFolder(tmp_path).task.write_text(Task(spec=spec).model_dump_json())
    model = AutoModelForCausalLM.from_pretrained(student)
    sitter = Sitter(Job(JobFolder(tmp_path)), model, Renderer(student), spec)
    reference = [{"role": "assistant", "content": "yes"}]
    questions = [
        sitter.question(
            n, {"messages": [{"role": "user", "content": "why? " * n + str(n)}], "references": reference}
        )
        for n in range(6)
    ]
    assert prefix.length(model, [question.reference[0] for question in questions]) > 60
    together = sorted(sitter.answer(questions), key=lambda answer: answer.row)
    alone = [sitter.answer([question])[0] for question in questions]
    assert [answer.text for answer in together] == [answer.text for answer in alone]
    assert [answer.nats for answer in together] == pytest.approx([answer.nats for answer in alone], rel=1e-4)


def test_nothing_is_shared_past_an_answer_or_under_a_sliding_window(tiny_student, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny_student)
    assert prefix.length(model, [Sequence.of(OPENING, [1, 2])] * 2) == len(OPENING) - 1
    assert prefix.length(model, [Sequence.of(OPENING[:1], OPENING)] * 2) == 0
    window = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 0}
    assert (
        prefix.length(AutoModelForCausalLM.from_pretrained(make_student(tmp_path, "qwen2", **window)), ROWS)
        == 0
    )
