"""What an owner does with a dataset: bring it, map it, confirm it, download it and delete it."""

import hashlib
from collections.abc import Iterable, Iterator
from itertools import islice

from django.db import transaction
from django.utils import timezone

from machines import wake
from machines.files import store
from machines.jobs import transitions
from machines.models import StoredFile
from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.rows import Example, as_downloaded, content_of, dump_line
from training.datasets import labelling
from training.datasets.importing import import_dataset, settled
from training.models import Dataset, Project
from training.readers import Mapping
from webapp.accounts.models import User

State = Dataset.State
USABLE = (State.READY, State.UNLABELLED)


def bring(
    owner: User,
    upload: int | None,
    remote: str,
    mapping: Mapping,
    accept_skipped: bool,
    usual_mapping: dict[str, str],
) -> Dataset:
    """The same file with the same mapping is the same dataset, unless the hub's copy has been damaged."""
    fields = {"owner": owner, "mapping": mapping.model_dump(), "usual_mapping": usual_mapping}
    source = StoredFile.objects.owned_by(owner).filter(pk=upload or 0, state="stored", attempt=None).first()
    if not source and not remote:
        raise Refusal("A dataset needs a finished upload, or the name of a Hugging Face dataset.")
    if source:
        alike = Dataset.objects.filter(
            owner=owner, state__in=USABLE, name=source.name, source__sha256=source.sha256
        )
        for same in (each for each in alike if Mapping(**each.mapping) == mapping):
            as_read = mapping.columns or same.usual_mapping == usual_mapping
            if as_read and same.file and store.is_whole(same.file):
                store.release([source])
                return same
    name = source.name if source else remote
    dataset = Dataset.objects.create(
        **fields, name=name, source=source, remote=remote, accept_skipped=accept_skipped
    )
    import_dataset.soon(dataset)
    wake.owner(owner.pk)
    return dataset


@transaction.atomic
def remap(dataset: Dataset, mapping: Mapping) -> None:
    dataset = locked_unused(dataset, "read again")
    if dataset.job_id or dataset.requests_of_id or dataset.version > 1:
        how = "by a teacher" if dataset.job_id else "of requests" if dataset.version == 1 else "by editing"
        raise Refusal(f"{dataset} was made {how}, so it has no file to read again.", 409)
    fields = {
        "mapping": mapping.model_dump(),
        "state": State.IMPORTING,
        "progress": 0,
        "file": None,
        "report": None,
        "digest": "",
    }
    if not Dataset.objects.filter(pk=dataset.pk).exclude(state=State.IMPORTING).update(reason="", **fields):
        raise Refusal(f"{dataset} is being imported. Wait until that has ended.", 409)
    dataset.edits.all().delete()
    store.release([dataset.file])
    import_dataset.soon(dataset)


def confirm(dataset: Dataset) -> None:
    """Goes on without the rows that were left out, or that a teacher has yet to answer."""
    if dataset.state == State.LABELLING:
        labelling.settle(dataset)
    elif dataset.state == State.UNCONFIRMED:
        Dataset.objects.filter(pk=dataset.pk, state=State.UNCONFIRMED).update(**settled(dataset.findings))
    wake.owner(dataset.owner_id)


@transaction.atomic
def delete(dataset: Dataset) -> None:
    dataset = locked_unused(dataset, "deleted")
    if dataset.parent_id and dataset.versions.exclude(state=State.FAILED).exists():
        raise Refusal(f"{dataset} records changes that its later versions have. Delete those first.", 409)
    files = [dataset.source, dataset.file, dataset.changes]
    dataset.delete()
    if dataset.job:
        transitions.cancel(dataset.job.pk, timezone.now())
        transitions.remove(dataset.job)
    store.release(files)
    wake.owner(dataset.owner_id)


def locked(dataset: Dataset) -> Dataset:
    if found := Dataset.objects.select_for_update(no_key=True).filter(pk=dataset.pk).first():
        return found
    raise Refusal(f"{dataset} has been deleted.", 404)


def locked_unused(dataset: Dataset, what: str) -> Dataset:
    if users := (dataset := locked(dataset)).users:
        named = ", ".join(map(str, users[:5])) + (f" and {len(users) - 5} more" if len(users) > 5 else "")
        raise Refusal(f"{dataset} cannot be {what}, because a round or trial uses it: {named}.", 409)
    return dataset


def hold(datasets: Iterable[Dataset]) -> None:
    """Keeps them as they are until the transaction ends, by when something uses them."""
    for dataset in sorted(datasets, key=lambda each: each.pk):
        if locked(dataset).file_id != dataset.file_id:
            raise Refusal(f"{dataset} has just been given other columns. Check it, and try again.", 409)


def require_rows(dataset: Dataset) -> None:
    if not dataset.file:
        raise Refusal(f"{dataset} has not been imported.", 409)
    if not dataset.file.is_there:
        raise Refusal(f"The hub's copy of {dataset} is missing from its storage. Upload it again.", 404)


def require_for(user: User, project: Project, datasets: Iterable[Dataset | None]) -> None:
    """What was shared through one project must not reach another, where it would outlast the sharing."""
    for dataset in filter(None, datasets):
        if not (
            user.is_staff or dataset.owner_id == user.pk or dataset.projects.filter(pk=project.pk).exists()
        ):
            raise Refusal(
                f"{dataset} is shared with you for another project, and only for that.", 403, "datasets"
            )


def usable(user: User, ids: list[int], taught: list[int] | None = None) -> list[Dataset]:
    """Those with the ids in `taught` have a teacher, who labels what waits, and takes raw text as prompts."""
    datasets, kinds = [Dataset.objects.find(user, pk) for pk in dict.fromkeys(ids)], set()
    for dataset in datasets:
        labelled = dataset.pk in (taught or []) and dataset.can_be_labelled
        if dataset.state == State.LABELLING:
            raise Refusal(f"{dataset} is not ready. Its labelling has not finished.", 409)
        if dataset.state != State.READY and not labelled:
            raise Refusal(f"{dataset} is not ready. {dataset.reason or 'It is still being imported.'}", 409)
        kinds.add("chat" if labelled else dataset.findings.kind)
    if len(kinds) > 1:
        raise Refusal("Conversations, raw text and tokens cannot be mixed in one round or its exam.")
    return datasets


def digest_of(dataset: Dataset) -> str:
    """The same for the same rows in the same order, from whatever file."""
    if not dataset.digest:
        found = hashlib.sha256()
        for row in dataset.rows():
            found.update(dump_line(dict(sorted(content_of(row).items()))))
        dataset.digest = found.hexdigest()
        Dataset.objects.filter(pk=dataset.pk, file=dataset.file).update(digest=dataset.digest)
    return dataset.digest


def as_jsonl(examples: Iterable[Example], with_lines: bool = False) -> Iterator[bytes]:
    rows = (as_downloaded(row, with_lines) for row in examples)
    while chunk := b"".join(map(dump_line, islice(rows, 200))):
        yield chunk
