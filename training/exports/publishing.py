"""Sends a round's adapter, GGUFs and model card to Hugging Face, with its owner's stored token."""

import re
from contextlib import ExitStack
from pathlib import Path

from django.db import transaction
from django.db.models import Value

from machines import wake
from machines.chores import chore
from machines.files import store
from machines.launchers import credentials
from nodeagent.protocol import adapter
from nodeagent.protocol.errors import Refusal
from training.exports import artifacts, card
from training.models import Publication, Round
from webapp.accounts.models import User

State = Publication.State
REPOSITORY = re.compile(r"(?:hf:|https://huggingface\.co/)?(\w[\w.-]{0,95}/\w[\w.-]{0,95})/?", re.ASCII)


@transaction.atomic
def begin(user: User, round: Round, target: str, public: bool) -> Publication:
    """The same request again goes on from the files that have arrived."""
    if user != round.project.owner:  # nor staff, since it would be in the owner's name
        raise Refusal("Only the project's owner can publish.", 403)
    if not (named := REPOSITORY.fullmatch(target.strip())):
        raise Refusal("Name the repository as hf:OWNER/NAME.", field="repository")
    artifacts.adapter_of(round := Round.objects.locked(round))
    credentials.read(user.pk, credentials.HUGGING_FACE)
    publication, is_new = round.publications.get_or_create(defaults={"public": public}, repository=named[1])
    if not is_new and publication.state == State.SENDING and publication.public != public:
        raise Refusal(f"Round {round.pk} is being sent there already. Wait until that has ended.", 409)
    if publication.state != State.SENDING:
        publication.state, publication.public, publication.reason = State.SENDING, public, ""
        publication.save()
    send.soon(publication)
    return publication


def tell(publication: Publication, **fields: object) -> None:
    Publication.objects.filter(pk=publication.pk).update(**fields)
    wake.job(publication.round.job_id)


def give_up(publication: Publication, reason: str) -> None:
    token = credentials.hugging_face_token(publication.round.project.owner_id)
    reason = credentials.masked(reason, {"token": token} if token else {})
    tell(publication, state=State.FAILED, reason=reason[:1000])


@chore(
    lambda: Publication.objects.filter(state=State.SENDING),
    owner="round__project__owner",
    service=Value("Hugging Face"),
    only_calls=True,
    give_up=lambda publication, why: give_up(publication, f"Hugging Face could not be reached. {why}"),
)
def send(publication: Publication) -> None:
    """An outage raises, so the chore tries again."""
    from huggingface_hub.errors import HfHubHTTPError, HFValidationError

    try:
        with store.scratch() as folder, ExitStack() as opened:
            upload(publication, files_of(publication.round, folder, opened))
    except (Refusal, HFValidationError) as refusal:
        give_up(publication, str(refusal))
    except (HfHubHTTPError, RuntimeError) as raised:
        error = raised if isinstance(raised, HfHubHTTPError) else raised.__cause__  # a file's upload wraps it
        if (
            not isinstance(error, HfHubHTTPError)
            or (status := error.response.status_code) >= 500
            or status == 429
        ):
            raise
        why = f"It answered {status}: {error.server_message or 'no reason'}"
        if status in (401, 403):
            why = f"The stored token cannot write to {publication.repository}. Store one that can."
        give_up(publication, f"Hugging Face refused. {why}")


def files_of(round: Round, folder: Path, opened: ExitStack) -> dict[str, Path]:
    round = Round.objects.with_status().get(pk=round.pk)
    exported = {
        export.file_name(kind): file
        for export in artifacts.of(round)
        for kind, file in export.files.items()
        if kind != "ollama"
    }
    for name, file in {"the adapter": artifacts.adapter_of(round), **exported}.items():
        if not store.is_whole(file):
            raise Refusal(f"The hub's copy of {name} is damaged.")
    with store.on_disk(artifacts.adapter_of(round)) as archive:
        adapter.extract(archive, folder)
    (folder / "README.md").write_text(card.write(round).text, "utf-8")
    own = {path.name: path for path in sorted(folder.iterdir())}
    return own | {name: opened.enter_context(store.on_disk(file)) for name, file in exported.items()}


def upload(publication: Publication, files: dict[str, Path]) -> None:
    """Large files go one by one, and Hugging Face skips any that it has. One commit then shows them all."""
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

    name, project = publication.repository, publication.round.project
    api = HfApi(token=credentials.read(project.owner_id, credentials.HUGGING_FACE)["token"])
    url = api.create_repo(name, private=not publication.public, exist_ok=True)
    there = api.model_info(name)
    if not (there.private or publication.public):
        raise Refusal(f"{name} exists, and is public. Publish in public (--public), or take another name.")
    operations = []
    for number, (file, path) in enumerate(files.items(), 1):
        tell(publication, reason=f"Sending {file}, {number} of {len(files)}.")
        operations.append(CommitOperationAdd(file, path))
        api.preupload_lfs_files(name, operations[-1:])
    # What an earlier round left, such as its system prompt, would pass for this one's.
    earlier = Publication.objects.filter(repository=name, round__project__owner=project.owner_id)
    stale = {each for own in earlier.values_list("files", flat=True) for each in own} - files.keys()
    removals = [
        CommitOperationDelete(each.rfilename) for each in there.siblings or [] if each.rfilename in stale
    ]
    api.create_commit(name, [*operations, *removals], commit_message=f"{project.name}, {publication.round}")
    if publication.public and there.private:
        api.update_repo_settings(name, private=False)
    tell(publication, state=State.DONE, reason="", url=str(url), files=list(files))
