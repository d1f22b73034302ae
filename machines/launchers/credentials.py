"""An owner's credentials for other services: stored encrypted, and never shown again."""

import json
import re
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from machines import vault, wake
from machines.models import Credential, Launch
from nodeagent.protocol.errors import Refusal
from webapp.accounts import secrets

HUGGING_FACE = "huggingface"
VALUE = re.compile(r"[\w.=+-]{1,1000}", re.ASCII)  # so that it is safe in a header and in an address


@dataclass(frozen=True)
class Service:
    title: str
    fields: dict[str, str]  # from name to label
    hint: str


SERVICES = {
    "modal": Service(
        "Modal",
        {"token_id": "Token id", "token_secret": "Token secret"},
        "Make a token in your settings on Modal. Its id starts with ak-, and its secret with as-.",
    ),
    "kaggle": Service(
        "Kaggle",
        {"username": "Username", "token": "API token"},
        "Make a token in your settings on Kaggle. The account must be allowed GPUs and the internet.",
    ),
    HUGGING_FACE: Service(
        "Hugging Face",
        {"token": "Access token"},
        "For gated students, one that can only read is enough. Publishing needs one that can write. It goes "
        "only to Hugging Face, and to your jobs on your machines.",
    ),
}


def service_named(name: str) -> Service:
    if name not in SERVICES:
        raise Refusal(f"The hub keeps credentials for {', '.join(SERVICES)}, and for nothing else.", 404)
    return SERVICES[name]


def store(owner_id: int, name: str, given: dict[str, str]) -> None:
    service = service_named(name)
    values = {field: given.get(field, "").strip() for field in service.fields}
    for field, label in service.fields.items():
        if not VALUE.fullmatch(values[field]):
            raise Refusal(
                f"{label} ({field}) is missing, or has characters that {service.title} never uses.",
                field=field,
            )
    sealed = vault.seal(json.dumps(values))
    Credential.objects.update_or_create(owner_id=owner_id, service=name, defaults={"sealed": sealed})
    wake.owner(owner_id)


def forget(owner_id: int, name: str) -> None:
    title = service_named(name).title
    if Launch.objects.open().filter(owner_id=owner_id, machine_type__startswith=f"{name}:").exists():
        raise Refusal(f"The hub needs these to end your launches on {title}. Stop those first.", 409)
    Credential.objects.filter(owner_id=owner_id, service=name).delete()
    wake.owner(owner_id)


def overview(owner_id: int) -> list[dict[str, Any]]:
    """Each service, and when its credentials were stored."""
    stored = dict(Credential.objects.filter(owner_id=owner_id).values_list("service", "stored_at"))
    return [
        asdict(each) | {"service": name, "stored_at": stored.get(name)} for name, each in SERVICES.items()
    ]


def read(owner_id: int, name: str) -> dict[str, str]:
    title = SERVICES[name].title
    if not (stored := Credential.objects.filter(owner_id=owner_id, service=name).first()):
        raise Refusal(
            f"The hub has no {title} credentials of yours. Store them on the Machines page, under Platforms, "
            f"or with `roundhouse machines credentials {name}`.",
            409,
        )
    return json.loads(vault.unseal(stored.sealed, f"your {title} token"))


def hugging_face_token(owner_id: int) -> str:
    """Nothing where it is absent or cannot be read: most students need none."""
    with suppress(Refusal):
        return read(owner_id, HUGGING_FACE)["token"]
    return ""


def masked(text: str, values: dict[str, str]) -> str:
    """A platform's own words may repeat what it was sent."""
    for field, value in values.items():
        if field != "username":
            text = text.replace(value, "…")
    return secrets.mask(text)
