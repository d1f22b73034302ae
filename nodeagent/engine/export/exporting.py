"""An `export` job: an adapter becomes llama.cpp's adapter file, or a merged file with its Modelfile."""

import json
import resource
import shutil
import sys
import tarfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import gguf
from gguf import GGMLQuantizationType as Type

from nodeagent.engine.export import llama_cpp, merging, updates, writing
from nodeagent.engine.export.model_folder import ModelFolder
from nodeagent.engine.export.updates import Update
from nodeagent.engine.job import Job
from nodeagent.engine.models import fetching
from nodeagent.protocol import adapter, units
from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.exporting import (
    ADAPTER_GGUF,
    LLAMA_QUANTIZE,
    MERGED_GGUF,
    MODELFILE,
    OLLAMA_REQUEST,
    ExportSpec,
)
from nodeagent.protocol.messages import Result
from nodeagent.protocol.specs import ADAPTER

# What the matrices are written as. The library has no K-quants, so llama-quantize makes those from F16.
WRITTEN = {
    "f32": (Type.F32, gguf.LlamaFileType.ALL_F32),
    "f16": (Type.F16, gguf.LlamaFileType.MOSTLY_F16),
    "q8_0": (Type.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
    "q4_k_m": (Type.F16, gguf.LlamaFileType.MOSTLY_F16),
}
K_QUANT = "q4_k_m"
K_QUANT_SHARE = 0.55  # of F16's size, at most: a matrix of an awkward width stays at 8.5 bits


def export(job: Job, spec: ExportSpec) -> Result:
    if spec.quant == K_QUANT:
        llama_cpp.program(LLAMA_QUANTIZE)
    scratch = job.folder.root / "scratch"
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    try:
        model, changes, revision = gather(job, spec, scratch)
        if spec.quant:
            outputs = [MERGED_GGUF, MODELFILE, OLLAMA_REQUEST]
            notes = write_merged(job, spec, model, changes, scratch)
        else:
            outputs, notes = [ADAPTER_GGUF], []
            write_adapter(job, spec, model, changes, scratch)
        for name in outputs:
            (scratch / name).replace(job.folder.outputs / name)
    finally:
        shutil.rmtree(scratch)
    size = units.size((job.folder.outputs / outputs[0]).stat().st_size)
    job.log("\n".join([*notes, f"Wrote {outputs[0]}, {size}."]))
    habits = adapter.habits(job.folder.inputs / ADAPTER)
    summary = {
        "versions": versions(spec),
        "revision": revision,
        "peak_memory_mib": peak_mib(),
        "notes": notes,
        "habits": habits and habits.model_dump(),  # for the file's own sitting
    }
    return Result(outcome="done", outputs=outputs, summary=summary)


def gather(job: Job, spec: ExportSpec, scratch: Path) -> tuple[ModelFolder, dict[str, Update], str]:
    """The weights to start from, what to add to them, and the student's revision."""
    archive = job.folder.inputs / ADAPTER
    if adapter.is_model(archive):
        if not spec.quant:
            raise Refusal("This round trained a whole model, so it has no adapter file. Export it merged.")
        with tarfile.open(archive) as tar:
            writing.require_room(scratch, sum(member.size for member in tar))
        job.phase("Unpacking the model")
        adapter.extract(archive, scratch / "model")
        return ModelFolder.at(scratch / "model"), {}, spec.student.revision
    folder, revision = fetching.locate(job, spec.student, weights=bool(spec.quant))
    model = ModelFolder.at(folder)
    return model, updates.read(archive, model), revision


def new_writer(spec: ExportSpec, model: ModelFolder) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(None, model.architecture.name)
    if not spec.student.is_folder:
        writer.add_base_model_count(1)
        writer.add_base_model_name(0, spec.student.id)
        writer.add_base_model_version(0, spec.student.revision)
    return writer


def write_adapter(
    job: Job, spec: ExportSpec, model: ModelFolder, changes: dict[str, Update], scratch: Path
) -> None:
    writer = new_writer(spec, model)
    writer.add_name(spec.name)
    tensors = updates.adapter_file(writer, model, changes)
    writing.require_room(scratch, sum(tensor.size for tensor in tensors))
    writing.write(job, "Writing the adapter", writer, tensors, scratch / ADAPTER_GGUF)


def write_merged(
    job: Job, spec: ExportSpec, model: ModelFolder, changes: dict[str, Update], scratch: Path
) -> list[str]:
    # These import transformers, which the adapter file that follows every round does without.
    from nodeagent.engine.export import chat_template, modelfile, settings, vocabulary
    from nodeagent.engine.tokens.rendering import for_model

    job.phase("Reading the student")
    config, renderer = model.config.whole, for_model(model.folder, job.folder.inputs / ADAPTER)
    if not renderer.has_tokenizer:
        raise Refusal(
            "The student has no tokenizer, and a GGUF file needs one. Download the model's folder instead."
        )
    matrices, file_type = WRITTEN[str(spec.quant)]
    writer = new_writer(spec, model)
    context = settings.context_length(config, spec.max_length)
    settings.require_assumed(model.architecture, config)
    tensors = merging.merged(model, changes, matrices)
    tensors = settings.describe(writer, config, context, tensors) + tensors
    size = sum(tensor.size for tensor in tensors)
    writing.require_room(scratch, size + (int(size * K_QUANT_SHARE) if spec.quant == K_QUANT else 0))

    fields, notes = modelfile.request(renderer, spec, context, writer.arch)
    (scratch / MODELFILE).write_bytes(modelfile.text(fields, spec).encode())
    (scratch / OLLAMA_REQUEST).write_text(json.dumps(fields, indent=2))
    writer.add_type(gguf.GGUFType.MODEL)
    writer.add_file_type(file_type)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_sampling_temp(0)  # as the exam answers
    notes += vocabulary.describe(writer, renderer, config.vocab_size, spec.name)
    chat_template.describe(writer, renderer, spec.system)
    writing.write(job, "Writing the merged file", writer, tensors, scratch / MERGED_GGUF)
    if spec.quant == K_QUANT:
        job.phase("Quantising")
        source = (scratch / MERGED_GGUF).rename(scratch / "f16.gguf")
        llama_cpp.quantize(source, scratch / MERGED_GGUF, K_QUANT, job.obey_stop)
    return notes + settings.notes(config, context)


def versions(spec: ExportSpec) -> dict[str, Any]:
    libraries = ["gguf", "numpy", *(["transformers", "tokenizers"] if spec.quant else [])]
    programs = {"llama.cpp": llama_cpp.version()} if spec.quant == K_QUANT else {}
    return {name: version(name) for name in libraries} | programs


def peak_mib() -> int:
    """Of this process or of a program that it ran, whichever took more."""
    peak = max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return peak // (2**20 if sys.platform == "darwin" else 2**10)
