from datetime import datetime
from typing import Any

from django.db.models import QuerySet
from django.http import HttpResponseBase
from ninja import Field, Query, Router, Schema
from ninja.pagination import paginate

from machines.files import downloads
from nodeagent.protocol.errors import Refusal
from nodeagent.protocol.rows import as_downloaded
from training import projects
from training.datasets import browsing, editing, importing, labelling, lifecycle
from training.datasets.labelling import Progress
from training.exams import labels
from training.models import Dataset, Round, Sitting
from training.options import Money, NewLabelling, Text
from training.readers import Mapping, Report
from training.web.schemas import SittingOut
from webapp.accounts.auth import SignedIn

router = Router(tags=["datasets"])


class NewDataset(Schema):
    upload: int | None = None
    remote: str = Field("", max_length=255, description="In place of an upload: `hf:OWNER/NAME[:SPLIT]`.")
    mapping: Mapping = Mapping()
    accept_skipped: bool = False
    project: str = Field("", description="Its remembered columns serve if `mapping` is empty.")
    usual: Mapping | None = Field(
        None, description="Columns that serve in place of those, if the file has them."
    )


class DatasetOut(Schema):
    id: int
    name: str
    url: str = Field(alias="get_absolute_url")
    state: str = Field(alias="shown_state")
    progress: float
    reason: str
    teacher: str | None = Field(None, alias="job.asking.brief.model.name", description="That labels it.")
    cost: float | None = Field(None, alias="job.cost", description="Of its labelling.")
    labelling: Progress | None
    version: int
    parent: int | None = Field(alias="parent_id", description="The dataset that it is an edit of.")
    columns: list[str]
    mapping: dict[str, Any] = Field(description="What was chosen to read it.")
    report: Report | None
    created_at: datetime

    @staticmethod
    def resolve_reason(dataset: Dataset) -> str:
        return dataset.job.reason if dataset.job else dataset.reason

    @staticmethod
    def resolve_progress(dataset: Dataset) -> float:
        found = DatasetOut.resolve_labelling(dataset)
        return found.done / found.total if found else dataset.progress

    @staticmethod
    def resolve_labelling(dataset: Dataset) -> Progress | None:
        return labelling.progress(dataset.job) if dataset.job and not dataset.file_id else None


class Browsing(Schema):
    search: Text = Field("", max_length=200)
    show: str = Field("", description=f"One of {', '.join(filter(None, browsing.FILTERS))}.")
    answer: Text = ""
    limit: int = Field(50, ge=1, le=500)
    offset: int = Field(0, ge=0, le=10**9)


class RowsOut(Schema):
    items: list[dict[str, Any]]
    count: int


class Fixing(Schema):
    fixes: int = Field(description="A dataset whose rows replace those with their id, or else their prompt.")


class Checking(Schema):
    round: int


class ChangeOut(Schema):
    before: dict[str, Any] | None
    after: dict[str, Any] | None


class LabellingResumption(Schema):
    max_cost: Money | None = None


@router.post("datasets", response=DatasetOut)
def bring_dataset(request: SignedIn, new: NewDataset) -> Dataset:
    project = projects.lookup(request.auth, new.project)
    usual = new.usual.columns if new.usual else project.mapping if project else {}
    return lifecycle.bring(request.auth, new.upload, new.remote, new.mapping, new.accept_skipped, usual)


@router.get("datasets", response=list[DatasetOut])
@paginate
def list_datasets(request: SignedIn) -> QuerySet[Dataset]:
    return Dataset.objects.visible_to(request.auth).select_related("job__asking")


@router.get("datasets/{int:pk}", response=DatasetOut)
def show_dataset(request: SignedIn, pk: int) -> Dataset:
    return Dataset.objects.find(request.auth, pk)


@router.put("datasets/{int:pk}/mapping", response=DatasetOut)
def remap_dataset(request: SignedIn, pk: int, mapping: Mapping) -> Dataset:
    lifecycle.remap(Dataset.objects.reach(request, pk, owners=True), mapping)
    return show_dataset(request, pk)


@router.post("datasets/{int:pk}/confirm", response=DatasetOut)
def confirm_dataset(request: SignedIn, pk: int) -> Dataset:
    """Goes on without the rows that were left out, or that a labelling which has stopped did not reach."""
    lifecycle.confirm(Dataset.objects.reach(request, pk, owners=True))
    return show_dataset(request, pk)


@router.post("datasets/{int:pk}/label", response=DatasetOut)
def label_dataset(request: SignedIn, pk: int, new: NewLabelling) -> Dataset:
    """Gives the new dataset that the teacher makes. The same request again resumes its labelling."""
    return labelling.request(request.auth, Dataset.objects.reach(request, pk, owners=True), new)


@router.post("datasets/{int:pk}/stop", response=DatasetOut)
def stop_labelling(request: SignedIn, pk: int) -> Dataset:
    labelling.stop(Dataset.objects.reach(request, pk, owners=True))
    return show_dataset(request, pk)


@router.post("datasets/{int:pk}/resume", response=DatasetOut)
def resume_labelling(request: SignedIn, pk: int, limits: LabellingResumption | None = None) -> Dataset:
    labelling.resume(Dataset.objects.reach(request, pk, owners=True), limits.max_cost if limits else None)
    return show_dataset(request, pk)


@router.get("datasets/{int:pk}/download", url_name="download-dataset")
def download_dataset(request: SignedIn, pk: int, lines: bool = False) -> HttpResponseBase:
    """With `lines`, each row says where it was in the uploaded file."""
    lifecycle.require_rows(dataset := show_dataset(request, pk))
    return downloads.stream(
        lifecycle.as_jsonl(dataset.rows(), lines), f"dataset-{pk}.jsonl", "application/jsonl"
    )


@router.get("datasets/{int:pk}/rows", response=RowsOut)
def list_rows(request: SignedIn, pk: int, asked: Query[Browsing]) -> dict[str, Any]:
    wanted = browsing.Filter(asked.search, asked.show, asked.answer)
    rows, count = browsing.page(show_dataset(request, pk), wanted, asked.offset, asked.limit)
    return {"items": [{"row": number} | as_downloaded(row, True) for number, row in rows], "count": count}


@router.post("datasets/{int:pk}/edit", response=DatasetOut)
def edit_dataset(request: SignedIn, pk: int, new: Fixing) -> Dataset:
    """Gives the new version. `GET` it until its `state` is no longer `importing`."""
    dataset, fixes = Dataset.objects.reach(request, pk), Dataset.objects.find(request.auth, new.fixes)
    return Dataset.objects.get(pk=editing.save(request.auth, dataset, fixes).pk)


@router.get("datasets/{int:pk}/changes", response=list[ChangeOut])
def list_changes(request: SignedIn, pk: int) -> list[dict[str, Any]]:
    """Since the version that it was made from."""
    dataset = show_dataset(request, pk)
    changes = dataset.changed_rows() if dataset.file else []
    return [{side: row and as_downloaded(row, True) for side, row in each.items()} for each in changes]


@router.post("datasets/{int:pk}/check", response=SittingOut)
def check_labels(request: SignedIn, pk: int, new: Checking) -> Sitting:
    """Has a round's adapter answer its rows. `sittings/ID/answers?doubtful=true` lists likely mistakes."""
    return labels.check(Dataset.objects.reach(request, pk), Round.objects.reach(request, new.round))


@router.get("datasets/{int:pk}/left-out", url_name="dataset-left-out")
def list_left_out(request: SignedIn, pk: int) -> HttpResponseBase:
    """Every line that the import left out, with why. The report lists 20 for each reason."""
    dataset = Dataset.objects.reach(request, pk, owners=True)
    if not (dataset.report and dataset.source and dataset.source.is_there):
        raise Refusal(f"The hub has no imported file of {dataset} to read.", 409)
    return downloads.stream(
        importing.left_out(dataset), f"dataset-{pk}-left-out.txt", "text/plain; charset=utf-8"
    )


@router.delete("datasets/{int:pk}")
def delete_dataset(request: SignedIn, pk: int) -> None:
    lifecycle.delete(Dataset.objects.reach(request, pk, owners=True))
