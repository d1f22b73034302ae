"""A student's habits, from training through to a sitting's marks and a chat."""

import json

import pytest
from safetensors.numpy import load_file, save_file

from nodeagent.protocol import adapter, checkpoint
from nodeagent.protocol.scorers import SCORERS
from nodeagent.protocol.specs import ADAPTER
from tests.nodeagent.engine.jobs import SUMS, question, stop_at, turns
from tests.nodeagent.engine.test_chat import Chat
from tests.support import templates
from tests.support.tiny import CHATML, make_student

TOOLS = [{"type": "function", "function": {"name": "at", "description": "?", "parameters": {}}}]
FUNCTION = {"name": "at", "arguments": {"p": "X"}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": FUNCTION}]}
MEMORISE = {"max_steps": 60, "rank": 16, "lr": 0.02}


@pytest.fixture
def dressed(tmp_path):
    def dressed(name):
        folder = tmp_path / name
        size = templates.dress(folder, name)
        make_student(folder, vocab_size=size, hidden_size=64, max_position_embeddings=4096)
        templates.dress(folder, name)
        return folder

    return dressed


def asked(jobs, folder, run, text, **fields):
    chat = Chat(jobs, folder)
    key = chat.ask(text, adapter=chat.add("adapter-1", run.output()), max_tokens=200, **fields)
    return chat.finish().pieces(key)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_5_nothink", "gemma4", "lfm2_2_5", "glm4_7", "nemo"])
def test_a_memorised_call_scores_and_is_served_as_a_call(jobs, dressed, name):
    folder, right = dressed(name), {"messages": turns("Go"), "tools": TOOLS, "references": [CALLING]}
    run = jobs.train([{"messages": [*turns("Go"), CALLING], "tools": TOOLS}], student=folder, **MEMORISE)
    rows = [right, right | {"references": question("", "No.")["references"]}]
    answers = jobs.sit(rows, answer_limit=110, student=folder, adapter=run.output()).answers
    for scorer in ("tool_call", "exact"):
        assert list(map(SCORERS[scorer].mark, rows, answers)) == [1, 0]
    pieces = asked(jobs, folder, run, "Go", tools=TOOLS)
    assert [call.model_dump() for piece in pieces for call in piece.calls] == [FUNCTION]
    assert (pieces[-1].finish, "".join(piece.content for piece in pieces)) == ("stop", "")


@pytest.mark.parametrize("name", ["qwen3", pytest.param("deepseek_r1_distill", marks=pytest.mark.slow)])
def test_thinking_trains_sits_and_serves_and_only_the_final_answer_is_marked(jobs, dressed, name):
    folder, thought = dressed(name), "<think>\nUp by one\n</think>\n\n7"
    run = jobs.train([{"messages": turns("6?", thought)}], student=folder, thinking=True, **MEMORISE)
    row = question("6?", thought)
    (answer,) = jobs.sit([row], answer_limit=2, student=folder, adapter=run.output()).answers
    assert (answer.reasoning, answer.text, answer.stopped) == ("Up by one", "7", True)
    assert SCORERS["exact"].mark(row, answer) == 1
    pieces = asked(jobs, folder, run, "6?", stop=["\n"])
    assert ["".join(getattr(p, part) for p in pieces) for part in ("reasoning", "content")] == [
        "Up by one",
        "7",
    ]


def test_without_thinking_reasoning_is_removed_and_counted(jobs):
    run = jobs.train([{"messages": turns("6?", "<think>Up</think>7")}] * 3, max_steps=1)
    assert "3 rows have their reasoning removed" in run.text
    assert run.events("preview")[0].samples[0][-1].text == "7<|im_end|>"


def test_a_row_that_the_template_refuses_costs_a_sitting_that_row_alone(jobs, student):
    folder = student(
        template="{% if 'bad' in messages[0].content %}{{ raise_exception('No.') }}{% endif %}" + CHATML
    )
    run = jobs.sit([question("good", "1"), question("bad", "2")], student=folder)
    assert [answer.nats is not None for answer in run.answers] == [True, False]
    assert "1 exam rows count as unanswered, because the student's template refuses them (No.)" in run.text
    assert "refuses exam row 1" in jobs.sit([question("bad", "2")], student=folder).result.detail


def test_an_answer_ends_at_any_token_that_the_generation_config_names(jobs, student):
    folder = student()
    run = jobs.train([{"messages": turns("?", "a<|im_start|>b")}], student=folder, max_steps=30, rank=8)
    rows = [question("?", "a")]
    assert jobs.sit(rows, 20, student=folder, adapter=run.output()).answers[0].text == "a<|im_start|>b"
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [256, 257]}))
    run = jobs.train([{"messages": turns("?", "a<|im_start|>b")}], student=folder, max_steps=30, rank=8)
    assert jobs.sit(rows, 20, student=folder, adapter=run.output()).answers[0].text == "a"
    assert "".join(piece.content for piece in asked(jobs, folder, run, "?")) == "a"


def test_a_round_learns_to_stop_with_a_token_that_the_student_knows_or_is_refused(jobs, student):
    folder = student()
    assert "never learned" not in jobs.train(student=folder, max_steps=1).text
    weights = load_file(folder / "model.safetensors")
    weights["lm_head.weight"][-1] = weights["lm_head.weight"][0] * 1.001
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    refused = jobs.train(student=folder)
    assert (
        "<|im_end|>, a token that the student never learned" in refused.result.detail and not refused.losses
    )
    assert jobs.train(student=folder, method="full", max_steps=1).ending == ("done", "")

    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 256}))
    rows, options = [{"messages": turns("?", "ok")}], {"student": folder, "max_steps": 20, "rank": 8}
    run = jobs.train(rows, resume=jobs.train(rows, watch=stop_at(3), **options), **options)
    assert "Answers end with <|im_start|> instead" in run.text
    (answer,) = jobs.sit([question("?", "ok")], student=folder, adapter=run.output()).answers
    assert (answer.text, answer.stopped) == ("ok", True) and answer.nats < 2


def test_a_round_of_format_1_keeps_its_rendering(jobs, dressed):
    """Its prompts left DeepSeek's block open, and its answers kept their tags."""
    folder, rows = dressed("deepseek_r1_distill"), [{"messages": turns("6?", "<think>Up</think>7")}, *SUMS]
    stopped = jobs.train(rows, student=folder, watch=stop_at(1))
    header, tensors = stopped.checkpoint
    stored = checkpoint.dump(header.model_copy(update={"habits": None}), tensors)
    stopped.folder.checkpoint(1).write_bytes(stored)
    run = jobs.train(rows, student=folder, resume=stopped)
    prompt, answer = (span.text for span in run.events("preview")[0].samples[0])
    assert prompt.endswith("<think>\n") and answer.startswith("<think>Up</think>7")
    assert run.output() and adapter.habits(run.folder.outputs / ADAPTER) is None
    new = jobs.train(rows, student=folder)
    served = [asked(jobs, folder, each, "6?")[-1].prompt_tokens for each in (run, new)]
    assert served[1] - served[0] == len("\n") + 1 + len("\n\n")
