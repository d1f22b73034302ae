"""The format of an adapter: a PEFT folder in a `.tar.gz`, the same bytes for the same weights."""

import gzip
import io
import json
import tarfile
from pathlib import Path
from typing import Any

from safetensors.numpy import load, save

from nodeagent.protocol.checkpoint import Header, Tensors, section

WEIGHTS = "adapter_model.safetensors"
CONFIG = "adapter_config.json"
README = """\
# A LoRA adapter for {student}

These are the weights after step {step} of {steps}.{partial}
Use them with the student's chat template{system}.

```python
from peft import PeftModel
from transformers import AutoModelForCausalLM

student = AutoModelForCausalLM.from_pretrained({student!r}, revision={revision!r})
model = PeftModel.from_pretrained(student, "PATH/TO/THIS/FOLDER")
```
"""


def kept_step(header: Header) -> int:
    return header.progress.best_step or header.progress.step


def pack(header: Header, tensors: Tensors) -> bytes:
    """Takes a checkpoint's content, and packs its best weights, or its newest if none were validated."""
    identity, progress = header.identity, header.progress
    readme = README.format(
        student=identity.student,
        revision=header.adapter_config["revision"],
        step=kept_step(header),
        steps=progress.steps,
        partial=" They are partial: the round had not finished." if progress.step < progress.steps else "",
        system=" and the system prompt in `system.txt`" if identity.system_prompt else "",
    )
    files = {
        CONFIG: json.dumps(header.adapter_config, indent=2, sort_keys=True).encode(),
        WEIGHTS: save(section(tensors, "best") or section(tensors, "adapter"), metadata={"format": "pt"}),
        "README.md": readme.encode(),
    }
    if identity.system_prompt:
        files["system.txt"] = identity.system_prompt.encode()
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return gzip.compress(archive.getvalue(), compresslevel=1, mtime=0)


def unpack(path: Path) -> tuple[dict[str, Any], Tensors]:
    with tarfile.open(path) as tar:
        files = {member.name: file.read() for member in tar if (file := tar.extractfile(member))}
    return json.loads(files[CONFIG]), load(files[WEIGHTS])
