from typing import Any

from django.db.models import QuerySet
from django.http import HttpResponseBase
from ninja import Field, Router, Schema

from machines.files import downloads
from nodeagent.protocol.exporting import Quant
from nodeagent.protocol.messages import FileRef
from training.exports import artifacts, card, making, publishing, removal
from training.models import Export, Publication, Round
from training.options import Name
from training.web.rounds_api import find
from training.web.schemas import SittingOut
from webapp.accounts.auth import SignedIn

router = Router(tags=["exports"])


class NewExport(Schema):
    quant: Quant | None = Field(default=making.DEFAULT_QUANT, description="Null for the adapter alone.")


class ExportFile(Schema):
    kind: str
    name: str
    size: int
    sha256: str


class ExportOut(Schema):
    id: int
    round: int = Field(alias="round_id")
    quant: str | None
    state: str
    reason: str | None = Field(description="Why it waits or has failed.")
    phase: str | None = Field(None, alias="job.latest.phase.name")
    done: int | None = Field(None, alias="job.latest.phase.done")
    total: int | None = Field(None, alias="job.latest.phase.total")
    files: list[ExportFile]
    versions: dict[str, str] = Field({}, alias="job.summary.versions")
    notes: list[str] = Field([], alias="job.summary.notes")
    verification: str = Field(description="`verified`, `significant drop` or `not verified`.")
    why_unverified: str
    proving: bool = Field(description="A machine is giving the proof, or will when it is free.")
    proof: SittingOut | None = Field(description="The merged file's sitting, through llama-server.")
    adapter_score: float | None = Field(None, alias="rival.score", description="On the same exam.")

    @staticmethod
    def resolve_quant(export: Export) -> str | None:
        return export.quant or None

    @staticmethod
    def resolve_reason(export: Export) -> str | None:
        return export.job.reason or None

    @staticmethod
    def resolve_files(export: Export) -> list[dict[str, Any]]:
        return [
            {"kind": kind, "name": export.file_name(kind), "size": file.size, "sha256": file.sha256}
            for kind, file in export.files.items()
        ]


@router.post("rounds/{int:pk}/exports", response=ExportOut)
def create_export(request: SignedIn, pk: int, new: NewExport | None = None) -> Export:
    """Returns the identical export if there is one, and tries a failed one again."""
    round, quant = Round.objects.find(request.auth, pk), (new or NewExport()).quant
    made = artifacts.of(round).filter(quant=quant or "", job__state="done").last()
    if made and not round.project.access(request.auth).edits:  # a viewer's download begins so too
        return made
    return making.ensure(find(request, pk), quant)


@router.get("rounds/{int:pk}/exports", response=list[ExportOut])
def list_exports(request: SignedIn, pk: int) -> QuerySet[Export]:
    return artifacts.of(find(request, pk))


@router.get("exports/{int:pk}", response=ExportOut)
def show_export(request: SignedIn, pk: int) -> Export:
    return Export.objects.with_files().reach(request, pk)


@router.delete("exports/{int:pk}")
def remove_export(request: SignedIn, pk: int) -> None:
    removal.remove(show_export(request, pk))


@router.get("rounds/{int:pk}/files/{kind}", response=FileRef)
def describe_file(request: SignedIn, pk: int, kind: str, quant: Quant | None = None) -> FileRef:
    file, name = artifacts.file_of(find(request, pk), kind, quant or "")
    return file.ref(name)


@router.get("rounds/{int:pk}/download", url_name="download-round")
def download_round(
    request: SignedIn, pk: int, kind: str = "peft", quant: Quant | None = None
) -> HttpResponseBase:
    return downloads.respond(request, *artifacts.file_of(find(request, pk), kind, quant or ""))


@router.get("rounds/{int:pk}/card", response=card.Card)
def model_card(request: SignedIn, pk: int) -> card.Card:
    return card.write(find(request, pk))


class NewPublication(Schema):
    repository: Name = Field(description="`hf:OWNER/NAME`.")
    public: bool = False


class PublicationOut(Schema):
    id: int
    round: int = Field(alias="round_id")
    repository: str
    public: bool
    state: str = Field(description="`sending`, `done` or `failed`.")
    reason: str
    url: str
    files: list[str]


@router.post("rounds/{int:pk}/publications", response=PublicationOut)
def publish(request: SignedIn, pk: int, new: NewPublication) -> Publication:
    """The same request again goes on from the files that have arrived."""
    return Publication.objects.get(
        pk=publishing.begin(request.auth, find(request, pk), new.repository, new.public).pk
    )


@router.get("rounds/{int:pk}/publications", response=list[PublicationOut])
def list_publications(request: SignedIn, pk: int) -> QuerySet[Publication]:
    return find(request, pk).publications.all()
