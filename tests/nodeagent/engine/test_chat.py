"""A chat job, against transformers' own `generate` on a model that holds nothing else."""

import itertools
import os
import tarfile

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model

from nodeagent.engine.chat import serving, speakers
from nodeagent.engine.decoding import fast, rows
from nodeagent.engine.models import students
from nodeagent.engine.tokens.rendering import Renderer
from nodeagent.protocol.chat import GONE, QUESTION, ChatSpec, Question, Sampling
from nodeagent.protocol.folder import JobFolder, Task
from nodeagent.protocol.specs import Student
from tests.nodeagent.engine.jobs import Run, load, question, turns

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {}}}]


class Chat(Run):
    def __init__(self, jobs, student=None, **spec):
        spec = ChatSpec(student=Student(id=str(student or jobs.student)), **{"idle_seconds": 0} | spec)
        folder = JobFolder(jobs.root / f"chat-{next(jobs.numbers)}")
        folder.create()
        folder.task.write_text(Task(spec=spec).model_dump_json())
        super().__init__(folder)
        self.numbers = itertools.count(1)

    def add(self, name, content):
        (self.folder.inputs / name).write_bytes(content)
        return name

    def ask(self, *texts, **fields):
        sampling = {name: fields.pop(name) for name in list(fields) if name in Sampling.model_fields}
        asked = Question(messages=turns(*texts), sampling=Sampling(**{"max_tokens": 12} | sampling), **fields)
        key = f"{(number := next(self.numbers)):032x}"
        name = self.add(QUESTION + key, asked.model_dump_json().encode())
        os.utime(self.folder.inputs / name, (number, number))
        return key

    def pieces(self, key):
        return [piece for piece in self.events("piece") if piece.question == key]

    def said(self, key):
        return "".join(piece.content for piece in self.pieces(key))

    def last(self, key):
        return self.pieces(key)[-1]


@pytest.fixture
def script(monkeypatch, tiny_student):
    """Has every answer be this text."""

    def script(text):
        renderer = Renderer(tiny_student)
        ids = [*renderer.encode(text), renderer.end]
        monkeypatch.setattr(rows.Row, "_choose", lambda row, _: ids[len(row.ids)])

    return script


def plainly(model, student, *texts):
    renderer = Renderer(student)
    prompt = torch.tensor([renderer.prompt(turns(*texts), None)])
    out = model.generate(input_ids=prompt, do_sample=False, max_new_tokens=12, pad_token_id=renderer.end)
    ids = out[0, prompt.shape[1] :].tolist()
    text = renderer.decode(ids[:-1]) if ids[-1] == renderer.end else renderer.decode(ids).rstrip("\ufffd")
    return text.replace("\0", "\ufffd")


@pytest.mark.parametrize(
    "family, config",
    [("llama", {}), ("gpt2", {}), ("gemma3_text", {"sliding_window": 8, "tie_word_embeddings": False})],
)
def test_adapters_and_the_bare_student_answer_side_by_side_from_one_load(jobs, student, family, config):
    folder = student(family, **config)
    trained = [jobs.train(student=folder, rank=rank, seed=rank, lr=0.05) for rank in (2, 3)]
    chat = Chat(jobs, folder)
    names = ["", *(chat.add(f"adapter-{n}", run.output()) for n, run in enumerate(trained))]
    prompts = ["1 + 1", "1 + 2" + "?" * 300]  # the second is read in chunks, and begins as the first
    keys = [[chat.ask(prompt, adapter=name) for name in names] for prompt in prompts]
    assert chat.finish().ending == ("done", ""), chat.text

    models = [load(folder), *(PeftModel.from_pretrained(load(folder), run.peft_folder()) for run in trained)]
    expected = [[plainly(model, folder, prompt) for model in models] for prompt in prompts]
    assert [list(map(chat.said, row)) for row in keys] == expected
    assert len(set(expected[0])) == 3 and len(chat.events("loaded")) == 1
    order = [piece.question for piece in chat.events("piece")]
    assert order[:3] == keys[0]


def test_a_later_turn_reuses_the_earlier_ones_and_answers_the_same(jobs, tiny_student):
    chat, later = Chat(jobs, idle_seconds=0.1), []
    first = chat.ask("tell me")
    talk = ("tell me", "no", "why")
    chat.watch = lambda _, e: e.kind == "piece" and e.finish and not later and later.append(chat.ask(*talk))
    chat.finish()
    assert chat.last(later[0]).cached_tokens >= chat.last(first).prompt_tokens
    assert chat.said(later[0]) == plainly(load(tiny_student), tiny_student, *talk)


@pytest.mark.parametrize("free, loads", [(2**40, 2), (0, 3)])
def test_a_whole_model_stays_beside_the_student_if_there_is_room(jobs, monkeypatch, free, loads):
    monkeypatch.setattr(speakers, "free_bytes", lambda _: free)
    trained, chat = jobs.train(method="full"), Chat(jobs)
    whole = chat.add("adapter-whole", trained.output())
    keys = [chat.ask("1 + 1", adapter=name, method="full") for name in (whole, "", whole)]
    chat.finish()
    own, bare = (plainly(load(each), jobs.student, "1 + 1") for each in (trained.peft_folder(), jobs.student))
    assert list(map(chat.said, keys)) == [own, bare, own] and own != bare
    assert len(chat.events("loaded")) == loads


def test_a_qlora_adapter_answers_as_it_does_in_its_exam(jobs, monkeypatch):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)  # which has its own way
    archive = jobs.train(method="qlora", lr=0.05).output()
    chat = Chat(jobs, method="qlora")
    key = chat.ask("1 + 1", adapter=chat.add("adapter-q", archive), method="qlora", max_tokens=6)
    sat = jobs.sit([question("1 + 1", "2")], adapter=archive, method="qlora", answer_limit=40).answers[0]
    assert "NF4" in chat.finish().text
    assert chat.said(key) and sat.text.replace("\0", "\ufffd").startswith(chat.said(key))


def test_an_adapter_that_changes_the_students_weights_leaves_the_bare_student_alone(jobs, tmp_path):
    config = LoraConfig(r=4, lora_alpha=64, target_modules="all-linear", init_lora_weights="pissa")
    get_peft_model(load(jobs.student), config).save_pretrained(tmp_path / "pissa")
    chat = Chat(jobs)
    with tarfile.open(chat.folder.inputs / "adapter-pissa", "w:gz") as tar:
        for name in ("adapter_config.json", "adapter_model.safetensors"):
            tar.add(tmp_path / "pissa" / name, name)
    keys = [chat.ask("1 + 1", adapter=name) for name in ("adapter-pissa", "")]
    chat.finish()
    assert list(map(chat.said, keys)) == [plainly(load(jobs.student), jobs.student, "1 + 1")] * 2


def test_sampling_follows_its_seed_and_its_limits(jobs):
    chat, warm = Chat(jobs), {"temperature": 1.5}
    ways = [warm | {"seed": 1}, warm | {"seed": 1}, warm | {"seed": -2}, warm, warm, {}]
    keys = [chat.ask("hi", **way) for way in [*ways, warm | {"top_p": 0}, {"temperature": 1e-300}]]
    chat.finish()
    one, again, other, free, free_again, greedy, narrow, cold = map(chat.said, keys)
    assert one == again and greedy == narrow == cold
    assert len({one, other, free, free_again, greedy}) == 5


def test_penalties_count_earlier_tokens():
    logits, chance = torch.tensor([3.0, 2.0, 0.0]), torch.Generator()
    ways = [Sampling(), Sampling(frequency_penalty=0.6), Sampling(presence_penalty=0.6)]
    assert [rows.choose(logits, [0, 0], way, chance) for way in ways] == [0, 1, 0]


def test_pieces_are_whole_characters_and_never_part_of_a_stop_string(jobs, script):
    script("né 😀\0 EN ENDED")
    chat = Chat(jobs)
    whole, stopped = chat.ask("?", max_tokens=99), chat.ask("?", max_tokens=99, stop=["DED", "END"])
    cut, unmet = chat.ask("?", max_tokens=6), chat.ask("?", max_tokens=99, stop=["ED!"])
    chat.finish()
    assert [piece.content for piece in chat.pieces(whole)[:5]] == ["", "n", "é", " ", "😀"]
    assert [(chat.said(key), chat.last(key).finish) for key in (whole, stopped, cut, unmet)] == [
        ("né 😀\ufffd EN ENDED", "stop"),
        ("né 😀\ufffd EN ", "stop"),
        ("né ", "length"),
        ("né 😀\ufffd EN ENDED", "stop"),
    ]
    assert (chat.last(cut).tokens, chat.last(cut).prompt_tokens) == (6, 20)


def test_what_goes_wrong_with_a_question_ends_only_its_answer(jobs, student, script, monkeypatch):
    script("x" * 600)
    forward = fast.FastDecoder._forward

    def short_of_memory(self, runs):
        if any(len(row.prompt) == 19 + 491 for row in self.rows):
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return forward(self, runs)

    monkeypatch.setattr(fast.FastDecoder, "_forward", short_of_memory)
    misfit, chat = jobs.train(student=student(hidden_size=16)).output(), Chat(jobs)
    keys = [
        chat.ask("?" * 491),
        chat.ask("?" * 493),
        chat.ask("?", adapter=chat.add("adapter-misfit", misfit)),
        chat.ask("?", adapter=chat.add("adapter-damaged", b"no archive")),
        chat.ask("?" * 490, max_tokens=99),
    ]
    assert chat.finish().ending == ("done", ""), chat.text
    ends = [chat.last(key) for key in keys]
    assert [end.finish for end in ends] == ["failed", "too_long", "refused", "refused", "length"]
    assert "512 tokens, and the student's context holds 512" in ends[1].error
    assert "does not fit" in ends[2].error and chat.said(keys[-1]) == "xxx"


def test_it_stops_generating_for_an_asker_who_has_gone(jobs, script):
    script("x" * 400)
    chat = Chat(jobs)
    leaving, left = chat.ask("?", max_tokens=400), chat.ask("?")
    chat.add(GONE + left, b"")
    chat.watch = lambda _, event: getattr(event, "content", "") and chat.add(GONE + leaving, b"")
    chat.finish()
    assert chat.last(leaving).tokens == 1 and not chat.pieces(left)


@pytest.mark.parametrize(
    "cause, parting, finish",
    [("displaced", 600, "length"), ("displaced", 0, "failed"), ("signal", 600, "failed")],
)
def test_giving_way_ends_open_answers_and_takes_up_no_more(jobs, script, cause, parting, finish):
    script("x" * 20)
    chat = Chat(jobs, parting_seconds=parting, idle_seconds=600)
    keys = [chat.ask("?") for _ in range(serving.AT_ONCE + 1)]
    chat.watch = lambda _, event: getattr(event, "content", "") and chat.folder.request_stop(cause)
    assert chat.finish().ending == ("snapshot", cause)
    assert {chat.last(key).finish for key in keys[:-1]} == {finish} and not chat.pieces(keys[-1])


def test_a_student_with_no_tokenizer_has_no_chat(jobs, student, monkeypatch):
    monkeypatch.delattr(students, "ready")  # it is refused before any weights are loaded
    folder = student()
    for path in folder.glob("tokenizer*"):
        path.unlink()
    chat = Chat(jobs, folder)
    chat.ask("?")
    assert chat.finish().ending == ("failed", "refused") and "cannot chat" in chat.result.detail
