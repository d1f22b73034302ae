"""Downloads one split of a Hugging Face dataset as one file."""

import gzip
import re
import shutil
import tempfile
from pathlib import Path, PurePosixPath

from nodeagent.protocol.errors import Refusal

from .limits import Limits
from .names import listed

# Hugging Face keeps a Parquet copy of each dataset on this branch, as CONFIG/SPLIT/0000.parquet.
CONVERTED = "refs/convert/parquet"
DATA_FILE = re.compile(r"\.(parquet|(jsonl|json|csv|tsv)(\.gz)?)$")
SPLIT_WORD = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev)(?![a-z])")
Files = dict[str, int]  # sizes, by path


def parse_source(text: str) -> tuple[str, str] | None:
    """The id and split of `hf:OWNER/NAME[:SPLIT]`, or None for the name of a file."""
    if not text.startswith("hf:"):
        return None
    if not (match := re.fullmatch(r"hf:([\w.-]+/[\w.-]+)(?::([\w./-]+))?", text)):
        raise Refusal("Write a Hugging Face dataset as hf:OWNER/NAME, or hf:OWNER/NAME:SPLIT.")
    return match[1], match[2] or "train"


def fetch(
    dataset_id: str, split: str, folder: Path, limits: Limits, config: str = "", signed_in: bool = False
) -> tuple[Path, str]:
    """The file, and a name for it. `split` may be CONFIG/SPLIT.

    Only with `signed_in` is this computer's Hugging Face token sent: on a hub it is not the owner's.
    """
    from huggingface_hub import HfApi, errors

    if "/" in split:
        config, _, split = split.rpartition("/")
    api = HfApi(token=None if signed_in else False)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        try:
            info = api.dataset_info(dataset_id, revision=CONVERTED, files_metadata=True, timeout=30)
            converted = True
        except errors.RevisionNotFoundError:
            info, converted = api.dataset_info(dataset_id, files_metadata=True, timeout=30), False
        files = {file.rfilename: file.size or 0 for file in info.siblings or ()}
        shards = _choose(_arrange(files, converted), dataset_id, config, split or "train")
        limits.check_dataset(sum(shards.values()))
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            paths = [
                Path(
                    api.hf_hub_download(
                        dataset_id, s, repo_type="dataset", revision=info.sha, local_dir=scratch
                    )
                )
                for s in sorted(shards)
            ]
            target = _join(paths, folder, limits)
    except errors.HFValidationError as error:
        raise Refusal(f"{listed([dataset_id])} is not a dataset id, which looks like OWNER/NAME.") from error
    except errors.GatedRepoError as error:
        raise Refusal(f"{dataset_id} is gated. Accept its terms, download it and use that file.") from error
    except errors.RepositoryNotFoundError as error:
        raise Refusal(
            f"Hugging Face has no public dataset {dataset_id}. Check the spelling; if it is private, "
            "download it and use that file."
        ) from error
    except (errors.HTTPError, errors.LocalEntryNotFoundError, ConnectionError) as error:
        raise Refusal(
            f"{dataset_id} could not be downloaded from Hugging Face. Check the connection and try again.",
            502,
        ) from error
    return target, f"{dataset_id.replace('/', '-')}-{split or 'train'}{''.join(target.suffixes)}"


def _arrange(files: Files, converted: bool) -> dict[str, dict[str, Files]]:
    """Data files by config and split. Outside the Parquet branch, only their names tell."""
    configs: dict[str, dict[str, Files]] = {}
    for name, size in files.items():
        parts = PurePosixPath(name).parts
        if not DATA_FILE.search(name) or parts[-1].startswith((".", "dataset_info")):
            continue
        if converted and len(parts) == 3:
            config, split = parts[0], re.sub(r"-part\d+$", "", parts[1])
        else:
            shard = re.match(r"(\w+)-\d{5}-of-\d{5}", parts[-1]) or SPLIT_WORD.search(name.lower())
            split = shard[1] if shard else "train"
            config = parts[0] if len(parts) > 1 and parts[0] not in ("data", split) else "default"
        configs.setdefault(config, {}).setdefault(split, {})[name] = size
    return configs


def _choose(configs: dict[str, dict[str, Files]], dataset_id: str, config: str, split: str) -> Files:
    if not configs:
        raise Refusal(f"{dataset_id} has no Parquet, JSONL, JSON, CSV or TSV files.")
    config = config or (next(iter(configs)) if len(configs) == 1 else "default")
    if config not in configs:
        raise Refusal(
            f"{dataset_id} has the subsets {listed(configs)}. "
            f"Choose one by writing the split as {next(iter(configs))}/{split}."
        )
    if f"partial-{split}" in configs[config]:
        raise Refusal(
            f"{dataset_id} is too large to fetch whole. Download a part of it and use that file.", 413
        )
    if split not in configs[config]:
        raise Refusal(f"{dataset_id} has no split {listed([split])}, only {listed(configs[config])}.")
    return configs[config][split]


def _join(shards: list[Path], folder: Path, limits: Limits) -> Path:
    ending, *others = {match[0] for shard in shards if (match := DATA_FILE.search(shard.name))}
    target = folder / f"dataset{ending}"
    if len(shards) == 1:
        shards[0].replace(target)
    elif ending == ".parquet" and not others:
        from . import parquet

        parquet.join(shards, target, limits)
    elif ending.startswith(".jsonl") and not others:
        with target.open("wb") as joined:
            for shard in shards:
                with shard.open("rb") as file:
                    shutil.copyfileobj(file, joined)
                joined.write(gzip.compress(b"\n") if ending.endswith(".gz") else b"\n")
    else:
        names = listed(shard.name for shard in shards)
        raise Refusal(f"This split is in files that cannot be joined ({names}). Download them and use those.")
    return target
