"""Exports an adapter, and scores the file in llama-server and in Ollama by exact answers.

python -m tests.bench.exported ADAPTER.tar.gz EXAM.jsonl --answer-limit 46

The files are those of `roundhouse rounds download` and `roundhouse exams download`.
"""

import argparse
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

from nodeagent.engine.export import llama_cpp
from nodeagent.protocol import adapter
from nodeagent.protocol.exporting import MERGED_GGUF, ExportSpec
from nodeagent.protocol.folder import JobFolder, Task
from nodeagent.protocol.rows import dump_line, load_lines
from nodeagent.protocol.specs import ADAPTER, ANSWERS, EXAM_ROWS, ExamSpec, Student
from tests.support import ollama as real_ollama


def run(root, spec, inputs):
    """In an engine process of its own. Returns its outputs, its summary and its seconds."""
    folder = JobFolder(Path(tempfile.mkdtemp(dir=root)))
    folder.create()
    folder.task.write_text(Task(spec=spec).model_dump_json())
    for name, path in inputs.items():
        shutil.copy(path, folder.inputs / name)
    began = time.monotonic()
    subprocess.run([sys.executable, "-m", "nodeagent.engine", folder.root], check=True)
    seconds, result = time.monotonic() - began, folder.read_result()
    if result.outcome != "done":
        sys.exit(f"{result}\n{folder.events.read_text()[-2000:]}")
    return folder.outputs, result.summary, seconds


def export(root, arguments, quant):
    spec = ExportSpec(student=arguments.student, system=arguments.system, quant=quant)
    outputs, summary, seconds = run(root, spec, {ADAPTER: arguments.adapter})
    size = next(outputs.glob("*.gguf")).stat().st_size / 2**20
    print(
        f"{quant or 'adapter'}: {size:.0f} MiB, made in {seconds:.1f} s and {summary['peak_memory_mib']} MiB"
    )
    return outputs


def sit(root, arguments, runtime, inputs):
    spec = ExamSpec(
        student=arguments.student,
        system=arguments.system,
        answer_limit=arguments.answer_limit,
        runtime=runtime,
    )
    outputs = run(root, spec, inputs | {EXAM_ROWS: Path(root, EXAM_ROWS)})[0]
    return [answer["text"] for answer in load_lines((outputs / ANSWERS).read_bytes().splitlines())]


def ask_ollama(root, arguments, outputs, rows):
    """With the question alone: the system prompt and the sampling are the Modelfile's."""
    options = {"num_predict": arguments.answer_limit + 1, "num_thread": llama_cpp.threads()}
    with real_ollama.serving(Path(tempfile.mkdtemp(dir=root))) as ollama:
        ollama.create("exported", outputs)
        return [ollama.chat("exported", row["messages"], options)["message"]["content"] for row in rows]


def report(name, rows, texts):
    pairs = zip(rows, texts, strict=True)
    right = sum(any(text.strip() == each["content"] for each in row["references"]) for row, text in pairs)
    print(f"  {name}: {right} of {len(rows)} ({right / len(rows):.1%})", flush=True)


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("adapter", type=Path)
    parser.add_argument("exam", type=Path, nargs="?", help="without it, only the exports are measured")
    parser.add_argument("--answer-limit", type=int, default=256)
    parser.add_argument("--quant", nargs="+", default=["q8_0", "q4_k_m"])
    parser.add_argument("--peft", action="store_true", help="also sit the exam in transformers")
    arguments = parser.parse_args()
    config = adapter.unpack(arguments.adapter)[0]
    arguments.student = Student(id=config["base_model_name_or_path"], revision=config["revision"] or "")
    with tarfile.open(arguments.adapter) as tar:
        arguments.system = (
            tar.extractfile("system.txt").read().decode() if "system.txt" in tar.getnames() else ""
        )
    return arguments


def main():
    arguments = parse()
    chats = load_lines(arguments.exam.read_bytes().splitlines()) if arguments.exam else []
    rows = [{"messages": each["messages"][:-1], "references": each["messages"][-1:]} for each in chats]
    with tempfile.TemporaryDirectory() as root:
        Path(root, EXAM_ROWS).write_bytes(b"".join(map(dump_line, rows)))
        export(root, arguments, None)
        if rows and arguments.peft:
            report("PEFT", rows, sit(root, arguments, "transformers", {ADAPTER: arguments.adapter}))
        for quant in arguments.quant:
            outputs = export(root, arguments, quant)
            if rows:
                report(
                    "llama-server",
                    rows,
                    sit(root, arguments, "llama.cpp", {MERGED_GGUF: outputs / MERGED_GGUF}),
                )
                report("Ollama", rows, ask_ollama(root, arguments, outputs, rows))


if __name__ == "__main__":
    main()
