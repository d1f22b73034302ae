"""The owner's routes for join codes and machines."""

from datetime import datetime, timedelta
from typing import Any

from django.db.models import QuerySet
from ninja import Field, Router, Schema

from machines.fleet import joining, offers, script
from machines.models import JoinCode, Machine, MachineLine
from machines.models.fleet import Kind
from webapp.accounts import address
from webapp.accounts.auth import SignedIn

router = Router(tags=["machines"])
MAX_CODE_HOURS = 24 * 365


class NewCode(Schema):
    kind: Kind = Kind.SHELL
    name: str = ""
    hours: float | None = Field(None, gt=0, le=MAX_CODE_HOURS)
    reusable: bool | None = None


class CodeOut(Schema):
    id: int
    kind: str
    name: str
    reusable: bool
    expires_at: datetime


class MintedOut(CodeOut):
    line: str
    loopback: bool = Field(description="True when the line works only on the hub's own computer.")


class Offer(Schema):
    offered: bool = True
    keep_free_mib: int = Field(0, ge=0, lt=2**31)


class DeviceOut(Offer):
    key: str
    name: str
    total_mib: int
    free_mib: int
    job: str | None

    @staticmethod
    def resolve_job(device: Any) -> str | None:
        return device.attempt.job.title if device.attempt else None


class MachineOut(Schema):
    id: int
    name: str
    owner: str = Field(alias="owner.username")
    kind: str
    state: str
    seen_at: datetime | None
    devices: list[DeviceOut]
    system: str | None = Field(None, alias="inventory.system")
    versions: dict[str, str] | None = Field(None, alias="inventory.versions")
    ram_mib: int | None = Field(None, alias="inventory.ram_mib")
    ram_free_mib: int | None = Field(None, alias="inventory.ram_free_mib")
    disk_free_mib: int | None = Field(None, alias="inventory.disk_free_mib")


class LineOut(Schema):
    at: datetime
    text: str


@router.post("join-codes", response=MintedOut)
def mint_code(request: SignedIn, new: NewCode) -> dict[str, Any]:
    lasts = timedelta(hours=new.hours) if new.hours else None
    code, secret = joining.mint(request.auth, new.kind, new.name, lasts, new.reusable)
    url = address.of(request)
    shown = CodeOut.from_orm(code).model_dump()
    return shown | {"line": script.line(url, secret, code.kind), "loopback": address.is_loopback(url)}


@router.get("join-codes", response=list[CodeOut])
def list_codes(request: SignedIn) -> QuerySet[JoinCode]:
    return JoinCode.objects.visible_to(request.auth).usable()


@router.delete("join-codes/{int:pk}")
def revoke_code(request: SignedIn, pk: int) -> None:
    joining.revoke_code(JoinCode.objects.find(request.auth, pk))


@router.get("machines", response=list[MachineOut])
def list_machines(request: SignedIn) -> QuerySet[Machine]:
    return Machine.objects.visible_to(request.auth).active().with_devices()


@router.get("machines/{int:pk}", response=MachineOut)
def show_machine(request: SignedIn, pk: int) -> Machine:
    return Machine.objects.find(request.auth, pk)


@router.get("machines/{int:pk}/log", response=list[LineOut])
def machine_log(request: SignedIn, pk: int) -> QuerySet[MachineLine]:
    return Machine.objects.find(request.auth, pk).lines.all()


@router.post("machines/{int:pk}/pause", response=MachineOut)
def pause_machine(request: SignedIn, pk: int, paused: bool = True) -> Machine:
    offers.pause(Machine.objects.find(request.auth, pk), paused)
    return show_machine(request, pk)


@router.put("machines/{int:pk}/devices/{key}", response=MachineOut)
def offer_device(request: SignedIn, pk: int, key: str, offer: Offer) -> Machine:
    offers.offer(Machine.objects.find(request.auth, pk), key, offer.offered, offer.keep_free_mib)
    return show_machine(request, pk)


@router.post("machines/{int:pk}/revoke", response=MachineOut)
def revoke_machine(request: SignedIn, pk: int) -> Machine:
    joining.revoke(Machine.objects.find(request.auth, pk))
    return show_machine(request, pk)
