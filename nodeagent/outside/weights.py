"""Says which student a script's model came from, and saves what it has learned."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from safetensors.torch import load_file, save_file

from nodeagent.engine.models import fetching
from nodeagent.protocol import adapter
from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.specs import Student


def lora_config(model: Any) -> Any:
    configs = getattr(model, "peft_config", None) or {}
    return configs.get(active_adapter(model)) if configs else None


def active_adapter(model: Any) -> str:
    """PEFT's own models have a list, and those of transformers a method."""
    names = model.active_adapters
    return (names() if callable(names) else names)[0]


def named(model: Any, tokenizer: Any, name: str, revision: str) -> Student:
    if not name:
        name = getattr(model, "name_or_path", "") or getattr(tokenizer, "name_or_path", "")
        # Only some versions of transformers remember the commit.
        revision = revision or getattr(model.config, "_commit_hash", None) or ""
    folder = Path(name).expanduser()
    return Student(id=str(folder.absolute()) if name and folder.is_dir() else name, revision=revision)


def folder_of(student: Student) -> Path | None:
    """Without the network: the cache knows the commit that a branch had when the script loaded it."""
    if student.is_folder:
        return Path(student.id)
    try:
        config = try_to_load_from_cache(student.id, adapter.MODEL_CONFIG, revision=student.revision or None)
    except ValueError:  # no such id could exist
        return None
    return Path(config).parent if isinstance(config, str) else None


def pinned(student: Student) -> Student:
    if not (folder := folder_of(student)):
        return student
    if not student.is_folder:
        return Student(id=student.id, revision=folder.name)
    files = (path for pattern in fetching.WANTED for path in folder.glob(pattern))
    return Student(id=student.id, revision=fetching.digest(files))


def has_own_template(student: Student, tokenizer: Any) -> bool:
    if not (folder := folder_of(student)) or not isinstance(
        own := getattr(tokenizer, "chat_template", None), str
    ):
        return False
    if (file := folder / "chat_template.jinja").exists():
        return own != file.read_text(encoding="utf-8")
    file = folder / "tokenizer_config.json"
    return file.exists() and own != json.loads(file.read_bytes()).get("chat_template")


def is_sharded(model: Any) -> bool:
    """By FSDP or ZeRO 3, so that no one process has the weights."""
    return any(
        hasattr(each, "ds_id") or hasattr(each, "device_mesh") or hasattr(each, "_fsdp_flattened")
        for each in model.parameters()
    )


def save(model: Any, folder: Path) -> Path:
    """Returns the folder that has the files."""
    if not lora_config(model):
        model.save_pretrained(folder, max_shard_size=2**50)  # the hub's format has one file
        return folder
    name = active_adapter(model)
    model.save_pretrained(folder, selected_adapters=[name])
    return folder / name if (folder / name).is_dir() else folder


def collect(source: Path, target: Path, student: Student, since: float = 0) -> None:
    """Makes `target` hold what the hub's archive does, from what `save_pretrained` wrote after `since`."""
    names = (adapter.WEIGHTS, adapter.MODEL_WEIGHTS)
    saved = [name for name in names if (source / name).exists() and (source / name).stat().st_mtime >= since]
    if not saved:
        raise Refusal(f"The script saved no {' or '.join(names)} in {source}.")
    target.mkdir()
    if saved[0] == adapter.WEIGHTS:
        collect_adapter(source, target, student)
    else:
        collect_model(source, target, student)


def collect_adapter(source: Path, target: Path, student: Student) -> None:
    config = json.loads((source / adapter.CONFIG).read_bytes())
    config["base_model_name_or_path"] = student.id
    config["revision"] = None if student.is_folder else student.revision or None
    (target / adapter.CONFIG).write_text(json.dumps(config, indent=2, sort_keys=True))
    tensors = {  # NumPy, which reads them on the other side, has no bf16
        name: tensor.to(torch.float32) if tensor.is_floating_point() else tensor
        for name, tensor in load_file(source / adapter.WEIGHTS).items()
    }
    save_file(tensors, target / adapter.WEIGHTS, {"format": "pt"})


def collect_model(source: Path, target: Path, student: Student) -> None:
    """With the student's own tokenizer files, since saving a tokenizer again can change it."""
    folder = folder_of(student)
    own = [path for pattern in fetching.WANTED for path in folder.glob(pattern)] if folder else []
    for path in own:
        if ".safetensors" not in path.name:
            shutil.copyfile(path, target / path.name)
    for name in (adapter.MODEL_CONFIG, "generation_config.json"):
        if (source / name).exists():
            shutil.copyfile(source / name, target / name)
    try:
        (target / adapter.MODEL_WEIGHTS).hardlink_to(source / adapter.MODEL_WEIGHTS)
    except OSError:  # a mounted drive may have no links
        shutil.copyfile(source / adapter.MODEL_WEIGHTS, target / adapter.MODEL_WEIGHTS)
