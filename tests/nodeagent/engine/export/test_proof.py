"""An exported file sits the exam in real llama-server."""

import shutil
import subprocess
import sys

import psutil
import pytest

from nodeagent.engine.export import proof
from nodeagent.protocol.exporting import MERGED_GGUF
from nodeagent.protocol.rows import dump_line
from nodeagent.protocol.specs import EXAM_ROWS, ExamSpec, Student
from tests.nodeagent.engine.export.students import edit_json, export, made, make_student, needs, prepare
from tests.nodeagent.engine.jobs import Jobs, chat, question

TAUGHT = {"one": "uno", "two": "é🙂", "long": "a very long answer, that goes on and on"}
ROWS = [
    *(question(prompt, answer) for prompt, answer in TAUGHT.items()),
    question("unseen " * 70, "Ω?"),
    {"text": "raw text, 你好"},
    {"input_ids": [5, 6, 7]},
    question("too long " * 300, "no"),
]
LIMIT = 30


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    """A round as the engine trains it, with its own sitting and its merged file."""
    needs("llama-server")
    root = tmp_path_factory.mktemp("taught")
    student = make_student(root / "student", max_position_embeddings=768, initializer_range=0.2)
    jobs = Jobs(root / "jobs", student)
    round_ = jobs.train([chat(*pair) for pair in TAUGHT.items()], max_steps=40, rank=8, system="Be.")
    archive = made(round_)
    sitting = jobs.sit(ROWS, LIMIT, adapter=archive.read_bytes(), system="Be.")
    return student, made(export(root / "export", student, archive)), sitting.answers


def prepared(root, student, file, rows=ROWS):
    (root / EXAM_ROWS).write_bytes(b"".join(map(dump_line, rows)))
    spec = ExamSpec(student=Student(id=str(student)), system="Be.", answer_limit=LIMIT, runtime="llama.cpp")
    return prepare(root / "job", spec, {EXAM_ROWS: root / EXAM_ROWS, MERGED_GGUF: file})


def servers():
    return [child for child in psutil.Process().children(recursive=True) if child.name() == "llama-server"]


def test_the_file_answers_and_weighs_as_its_adapter_did(tmp_path, taught, monkeypatch):
    monkeypatch.setattr(proof, "STRIDE", 3)
    student, file, wanted = taught
    run = prepared(tmp_path, student, file).finish()
    assert [(each.text, each.stopped) for each in run.answers[:3]] == [
        ("uno", True),
        ("é🙂", True),
        (TAUGHT["long"][:LIMIT], False),
    ]
    for answer, own in zip(run.answers, wanted, strict=True):
        assert (answer.row, answer.stopped, answer.reference_tokens) == (
            own.row,
            own.stopped,
            own.reference_tokens,
        )
        assert answer.nats == pytest.approx(own.nats, abs=0.03 * own.reference_tokens)
    assert "other tokens" not in run.text
    assert run.result.summary["versions"]["llama.cpp"] != "unknown"
    assert not servers()


def test_a_stopped_sitting_continues_where_it_was(tmp_path, taught, monkeypatch):
    first, answer = prepared(tmp_path, *taught[:2], ROWS[:2]), proof.Sitter.answer
    with monkeypatch.context() as patch:
        patch.setattr(
            proof.Sitter, "answer", lambda *args: first.folder.request_stop("requested") or answer(*args)
        )
        first.finish()
    assert (first.ending, first.folder.saved_steps()) == (("snapshot", "requested"), [1])
    first.folder.stop.unlink()
    second = prepared(tmp_path, *taught[:2], ROWS[:2]).finish()
    assert [answer.text for answer in second.answers] == ["uno", "é🙂"]
    assert "Answered 1 row in" in second.text


def test_the_files_own_tokenizer_is_used_and_a_difference_is_told(tmp_path, taught):
    student = shutil.copytree(taught[0], tmp_path / "student")
    edit_json(
        student / "tokenizer.json",
        normalizer={"type": "Replace", "pattern": {"String": "one"}, "content": "two"},
    )
    run = prepared(tmp_path, student, taught[1], ROWS[:1]).finish()
    assert run.answers[0].text == "uno"
    assert "other tokens than training did" in run.text


def test_a_damaged_file_ends_with_llama_cpps_reason(tmp_path, taught):
    (damaged := tmp_path / "damaged.gguf").write_bytes(taught[1].read_bytes()[:-1000])
    result = prepared(tmp_path, taught[0], damaged).finish().result
    assert result.outcome == "crashed"
    assert "could not load the file" in result.detail
    assert "corrupted or incomplete" in result.detail


def test_a_machine_without_llama_cpp_says_so(tmp_path, taught, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "no llama-server" in prepared(tmp_path, *taught[:2]).finish().result.detail


def test_the_server_dies_with_an_engine_that_is_killed(taught):
    code = (
        "import sys; from nodeagent.engine.export.llama_cpp import serving\n"
        "with serving(sys.argv[1], 256) as server: print(server.child.process.pid, flush=True); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", code, taught[1]], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as engine:
        server = psutil.Process(int(engine.stdout.readline()))
        engine.kill()
    for _ in range(600):
        if not psutil.wait_procs([server], timeout=0.05)[1] or server.status() == psutil.STATUS_ZOMBIE:
            return
    server.kill()
    pytest.fail("llama-server outlived its engine")
