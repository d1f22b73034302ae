"""`roundhouse export`, and getting a round's files, which exports them if need be."""

import time
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from nodeagent.protocol import units
from nodeagent.protocol.errors import Refusal
from webapp.cli.output import AfterOutput, AsJson, Follow, Id, progress_bar, show, table
from webapp.cli.progress import POLL_SECONDS, UNFINISHED, Document
from webapp.cli.session import hub, patient


class Quant(StrEnum):
    f32 = "f32"
    f16 = "f16"
    q8_0 = "q8_0"
    q4_k_m = "q4_k_m"


class Kind(StrEnum):
    peft = "peft"
    gguf = "gguf"
    merged = "merged-gguf"
    modelfile = "modelfile"
    card = "model-card"


QuantOption = Annotated[
    Quant | None,
    typer.Option(
        case_sensitive=False,
        help="The merged file's quantisation. Default: q8_0, or for a download the newest export's. "
        "q4_k_m needs llama-quantize on a machine.",
    ),
]


def export(id: Id, quant: QuantOption = None, follow: Follow = False, as_json: AsJson = False) -> None:
    """Merge a round's adapter into its student, as GGUF with a Modelfile."""
    made = hub().call("POST", f"rounds/{id}/exports", json={"quant": quant or Quant.q8_0})
    made = finished(made, proof_too=True) if follow else made
    show(made, as_json, describe(made))
    if follow and made["state"] != "done":
        raise AfterOutput(f"The export did not end done: it is {made['state']}.")


def finished(made: Document, proof_too: bool = False) -> Document:
    """A proof is waited for only while some machine can give it."""
    with progress_bar() as update:
        while made["state"] in UNFINISHED or (proof_too and made["proving"]):
            if made["state"] == "done":
                update("Sitting the exam in llama.cpp")
            else:
                update(made["reason"] or made["phase"] or "Exporting", made["done"], made["total"])
            time.sleep(POLL_SECONDS)
            made = patient(hub()).call("GET", f"exports/{made['id']}")
    return made


def require(round_id: int, kind: str, quant: Quant | None) -> Document:
    """The export that has this kind of file. With no `quant`, any merged one will do."""
    there = [each for each in hub().call("GET", f"rounds/{round_id}/exports") if each["state"] == "done"]
    newest = next((each["quant"] for each in reversed(there) if each["quant"]), Quant.q8_0)
    wanted = {"quant": None if kind == Kind.gguf else quant or newest}
    made = finished(hub().call("POST", f"rounds/{round_id}/exports", json=wanted))
    if made["state"] != "done":
        raise Refusal(f"The export is {made['state']}. {made['reason']}")
    return made


def save(round_id: int, kind: str, quant: str | None, target: Path | None) -> Document:
    """A download that was cut goes on where it stopped."""
    from nodeagent import transfers
    from nodeagent.protocol.messages import FileRef

    query = f"quant={quant}" if quant else ""
    wanted = FileRef(**hub().call("GET", f"rounds/{round_id}/files/{kind}?{query}"))
    target, path = placed(target, wanted.name), f"rounds/{round_id}/download?kind={kind}&{query}"
    try:
        with progress_bar() as update:
            transfers.download(patient(hub()), path, wanted, target, lambda *n: update("Downloading", *n))
    except OSError as error:
        raise cannot_write(target, error) from error
    partial = f"-round-{round_id}-partial" in wanted.name
    return {"path": str(target), "size": wanted.size, "sha256": wanted.sha256, "partial": partial}


def save_card(round_id: int, target: Path | None) -> Document:
    card = hub().call("GET", f"rounds/{round_id}/card")
    target = placed(target, card["name"])
    try:
        return {"path": str(target), "size": target.write_bytes(card["text"].encode())}
    except OSError as error:
        raise cannot_write(target, error) from error


def save_rows(path: str, target: Path | None, name: str, **params: Any) -> Document:
    """It replaces the target only once it is whole."""
    from nodeagent.client import checked
    from nodeagent.protocol.folder import write_atomically

    def fetch() -> None:
        with hub().http.stream("GET", path, params=params) as response:
            write_atomically(place, checked(response).iter_bytes())

    place = placed(target, name)
    try:
        hub().retry(fetch)
    except OSError as error:
        raise cannot_write(place, error) from error
    return {"path": str(place), "size": place.stat().st_size}


def publish(
    id: Id,
    repository: Annotated[str, typer.Argument(metavar="hf:OWNER/NAME")],
    public: Annotated[bool, typer.Option("--public", help="Let anyone see it.")] = False,
    as_json: AsJson = False,
) -> None:
    """Send a round's adapter, GGUFs and model card to Hugging Face. Run again, it resumes."""
    sent = hub().call(
        "POST", path := f"rounds/{id}/publications", json={"repository": repository, "public": public}
    )
    with progress_bar() as update:
        while sent["state"] == "sending":
            update(sent["reason"] or "Waiting to send")
            time.sleep(POLL_SECONDS)
            sent = next(each for each in patient(hub()).call("GET", path) if each["id"] == sent["id"])
    if sent["state"] != "done":
        raise Refusal(sent["reason"])
    show(
        sent,
        as_json,
        f"Published {'in public' if public else 'privately'} at {sent['url']}: {', '.join(sent['files'])}.",
    )


def placed(target: Path | None, name: str) -> Path:
    return (target or Path()) / Path(name).name if not target or target.is_dir() else target


def cannot_write(target: Path, error: OSError) -> Refusal:
    return Refusal(f"Cannot write {target}: {error.strerror}.")


def describe(made: Document) -> str:
    files = [[each["kind"], f"{each['name']} ({units.size(each['size'])})"] for each in made["files"]]
    rows = [
        ["Export", f"{made['id']} of round {made['round']}, {made['quant']}"],
        ["State", made["state"]],
        ["Reason", made["reason"]],
        *(row for row in files if row[0] != "ollama"),
        ["Proof", made["state"] == "done" and describe_proof(made)],
        *(["Note", note] for note in made["notes"]),
    ]
    return table([], [row for row in rows if row[1]])


def describe_proof(made: Document) -> str:
    if made["why_unverified"]:
        return f"{made['verification']}. {made['why_unverified']}"
    unit = made["proof"]["exam"]["unit"]
    own, adapter = units.score(made["proof"]["score"], unit), units.score(made["adapter_score"], unit)
    return f"{made['verification']}: {own} in llama.cpp, and {adapter} as the adapter"
