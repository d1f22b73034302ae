"""A round's config: all that made its adapter, as TOML, from which another round makes the same."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import tomlkit
from pydantic import ValidationError

from nodeagent.protocol.errors import Refusal
from training.config import Config, Data, read
from training.datasets import lifecycle
from training.exams import indexing, ledgers
from training.models import Dataset, Project, Round, Sides
from training.options import NewRound
from training.readers import Mapping
from training.scoring import splits
from webapp.accounts.models import User

PLACEMENT = {"machine", "launch", "gpu_memory", "hours", "fit", "max_cost", "allow_cpu", "checkpoint_every"}
UNSAID: tuple[object, ...] = (None, "", [])


def datasets_of(round: Round, sides: Sides | None) -> list[Dataset]:
    own = round.datasets.in_bulk()
    return [own[pk] for pk in (sides.datasets if sides else sorted(own))]


def sides_of(round: Round) -> Sides:
    """Those of a round of format 1 follow from what it trained on."""
    if stored := Sides.objects.filter(round=round).first():
        return stored
    datasets, trained = datasets_of(round, None), ledgers.read(round.trained).trained
    rows = indexing.index_of(datasets)
    allowed = np.isin(rows.group, trained) & np.isin(rows.key, trained)
    usable, wanted = rows.where(allowed), round.options.validation_rows
    drawn = splits.draw_validation(usable, splits.validation_size(usable) if wanted is None else wanted)
    return Sides(
        datasets=[each.pk for each in datasets],
        left_out=np.flatnonzero(~allowed).tolist(),
        validation=np.flatnonzero(allowed & np.isin(rows.group, drawn)).tolist(),
    )


def described(dataset: Dataset) -> dict[str, Any]:
    lifecycle.require_rows(dataset)
    found = {"name": dataset.name, "rows": dataset.findings.kept, "sha256": lifecycle.digest_of(dataset)}
    mapping = Mapping(**dataset.mapping)
    if not mapping.columns and Mapping(**dataset.usual_mapping).columns:  # the project's may have served
        mapping = dataset.findings.mapping
    read_with = mapping.model_dump(exclude_defaults=True, exclude={"prompts"})
    return found | ({"mapping": read_with} if read_with and dataset.source_id else {})


def write(round: Round) -> str:
    if round.outside:
        raise Refusal(f"Round {round.pk} was trained by its owner's script, which is its config.", 409)
    if not round.split or round.searching:
        raise Refusal(
            f"Round {round.pk} has yet to {'find its rate' if round.split else 'split its data'}.", 409
        )
    sides, options = sides_of(round), round.options
    settings: dict[str, Any] = {"student": round.student, "revision": round.revision, "system": round.system}
    settings |= options.model_dump(exclude={*PLACEMENT, "search", "validation_rows"}, exclude_none=True)
    scorer = round.job.spec.get("scorer") or (round.scorer if not round.judge else "")
    settings |= {name: value for name, value in (("scorer", scorer), ("exam_rows", round.exam_rows)) if value}
    if round.continues is not None:
        if not (round.parent and round.parent.adapter):
            raise Refusal(f"Round {round.pk} continues {round.origin}, so it cannot be repeated.", 409)
        settings["continues"] = round.parent.adapter.sha256
    settings["datasets"] = [described(each) for each in datasets_of(round, sides)]
    settings |= {"exam": described(round.exam_source)} if round.exam_source else {}
    settings["split"] = {
        name: " ".join(map(str, getattr(sides, name))) for name in ("left_out", "validation")
    }
    document = tomlkit.document()
    for line in remarks(round):
        document.add(tomlkit.comment(line))
    document.update(settings)
    return tomlkit.dumps(document)


def remarks(round: Round) -> Iterable[str]:
    yield f"Round {round.pk}. `roundhouse train PROJECT --config FILE` repeats it."
    if round.has_finished_adapter and round.adapter:
        yield f"Its adapter's SHA-256: {round.adapter.sha256}"
    if round.options.fit:
        yield "It was fitted to a deadline. If that shortened its schedule, a repeat will differ."
    if round.search.winner:
        yield f"Its rate won a search of {len(round.search.rates)}."
    if placed := round.options.model_dump(include=PLACEMENT, exclude_defaults=True):
        yield f"It ran with {placed!a}, which a repeat does not take over."


def found(candidates: Iterable[Dataset], wanted: Data) -> Dataset | None:
    alike = (
        each for each in candidates if each.findings.kept == wanted.rows and each.file and each.file.is_there
    )
    return next((each for each in alike if lifecycle.digest_of(each) == wanted.sha256), None)


def applied(user: User, project: Project, new: NewRound) -> tuple[NewRound, Sides | None]:
    """What the request itself gives outranks the config."""
    config = read(new.config)
    given = new.model_dump(exclude_unset=True, exclude={"config"})
    given = {n: value for n, value in given.items() if value not in UNSAID or (n, value) == ("system", "")}
    if "epochs" in given or "max_steps" in given:
        given = {"epochs": None, "max_steps": None} | given
    if given.get("student", config.settings.get("student")) != config.settings.get("student"):
        given.setdefault("revision", "")
    try:
        merged = NewRound(**config.settings | given)
    except ValidationError as error:
        problem = error.errors()[0]
        raise Refusal(f"In the config, {problem['loc'][0]}: {problem['msg']}.", field="config") from None
    ready = Dataset.objects.visible_to(user).filter(state=Dataset.State.READY)
    stored = [*(ready.filter(projects=project) if project.pk else []), *ready.owned_by(user)]
    if config.continues and merged.parent is None:
        if not (parent := Round.objects.visible_to(user).filter(adapter__sha256=config.continues).first()):
            raise Refusal(
                "The config continues an adapter that this hub lacks. Repeat that round first.", 409, "config"
            )
        merged.parent = parent.pk
    if config.exam and not merged.exam and (exam := found(stored, config.exam)):
        merged.exam = exam.pk
    if not config.datasets:
        return merged, None
    order = ordered(config, lifecycle.usable(user, merged.datasets), stored)
    merged.datasets = list(dict.fromkeys(order))
    if not config.split or given.keys() & {"validation_rows", "objective", "exam_rows"}:
        return merged, None
    return merged, Sides(datasets=order, given=True, **config.split.model_dump())


def ordered(config: Config, brought: list[Dataset], stored: list[Dataset]) -> list[int]:
    matches = [found([*brought, *stored], each) for each in config.datasets]
    if other := next((each for each in brought if each not in matches), None):
        raise Refusal(
            f"{other} has other rows than any that the config names. To use its settings on other data, "
            "remove its datasets and its split.",
            field="config",
        )
    for match, wanted in zip(matches, config.datasets, strict=True):
        if not match:
            raise Refusal(
                f"The hub lacks {wanted.name}, of {wanted.rows:,} rows. Bring it (--data).", 409, "config"
            )
    return [each.pk for each in matches if each]
