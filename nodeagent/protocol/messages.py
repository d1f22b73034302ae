"""What a machine and the hub say to each other.

The hub never sends a command: it repeats the whole of what a machine should be doing, and the machine
makes that true. So any message may be lost or come twice. Fields are only ever added, with defaults,
because an agent that is busy outlives an upgrade of the hub. Only a chat's messages are never repeated:
if one is lost, the hub asks the question anew.
"""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, TypeAdapter

from nodeagent.protocol.checking import Findings
from nodeagent.protocol.events import Event, Piece
from nodeagent.protocol.habits import Habits
from nodeagent.protocol.specs import Precision

VERSION = 1
SOCKET_PATH = "/ws/machine/"
ATTEMPT_HEADER = "Roundhouse-Attempt"
PIECE_BYTES = 8 * 1024 * 1024
ATTEMPT_OVER = 410  # the HTTP status for any request that names an attempt which has ended

# Why a snapshot was taken. The owner's causes stop the job; the machine's put it back in the queue.
OwnerCause = Literal["requested", "deadline", "cost", "displaced"]
MachineCause = Literal["signal", "disk", "memory", "time_limit", "pause", "restart"]
Cause = OwnerCause | MachineCause

Sha256 = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
FileName = Annotated[str, Field(pattern=r"^\w[\w.-]{0,99}$")]
Serial = Annotated[int, Field(ge=0, lt=2**63)]
Mib = Annotated[int, Field(ge=0, lt=2**31)]


class DeviceInfo(BaseModel):
    key: str = Field(pattern=r"^(cpu|mps|cuda:\d{1,3})$")
    name: str = Field(max_length=200)
    total_mib: Mib
    free_mib: Mib
    uuid: str = ""


class Inventory(BaseModel):
    system: str = ""
    versions: dict[str, str] = {}
    devices: list[DeviceInfo] = Field([], max_length=64)
    programs: list[Annotated[str, Field(max_length=64)]] = Field([], max_length=64)
    ram_mib: Mib = 0
    ram_free_mib: Mib = 0
    disk_free_mib: Mib = 0
    precisions: dict[str, Precision] = Field({}, max_length=64)  # what `auto` becomes, by a device's key
    hugging_face_token: bool = True  # it has one of its own; an older agent does not say, and may have


class Heartbeat(BaseModel):
    type: Literal["heartbeat"] = "heartbeat"
    version: int = VERSION
    beat: Serial
    instance: str = Field(max_length=32)  # new for each start of the agent
    agent: str = Field(max_length=64)  # the hash of the code that it runs
    inventory: Inventory
    held: list[Serial] = []  # attempts that occupy a device, or have something left to deliver
    leaving: bool = False
    log: list[str] = []


class Events(BaseModel):
    type: Literal["events"] = "events"
    attempt: Serial
    first: int = Field(ge=1, lt=2**63)  # an attempt numbers its events from one
    events: list[Event]


class Assignment(BaseModel):
    attempt: int
    devices: list[str]
    snapshot: Cause | None = None
    briefing: int = 0  # rises when the job gains an input
    beside: bool = False  # it shares its device with whatever else runs there


class Orders(BaseModel):
    type: Literal["orders"] = "orders"
    beat: int  # the newest heartbeat that these take into account
    assignments: list[Assignment]
    agent: str
    heartbeat_seconds: float


class Ack(BaseModel):
    type: Literal["ack"] = "ack"
    attempt: int
    stored: int  # every event up to this number is committed


class Dismissed(BaseModel):
    type: Literal["dismissed"] = "dismissed"
    reason: str


class Ask(BaseModel):
    """For a chat's engine: a part of a question, as JSON, or news of how its asker is getting on."""

    type: Literal["ask"] = "ask"
    attempt: int
    key: str
    part: str = ""
    last: bool = False
    read: int = 0  # how many of its pieces the asker has taken
    gone: bool = False  # nobody waits any longer; with no key, for any answer


class Said(BaseModel):
    type: Literal["said"] = "said"
    piece: Piece


FROM_MACHINE: TypeAdapter[Heartbeat | Events | Said] = TypeAdapter(
    Annotated[Heartbeat | Events | Said, Field(discriminator="type")]
)
FROM_HUB: TypeAdapter[Orders | Ack | Dismissed | Ask] = TypeAdapter(
    Annotated[Orders | Ack | Dismissed | Ask, Field(discriminator="type")]
)


# The rest travels over HTTP.


class FileRef(BaseModel):
    id: int
    name: FileName
    size: int
    sha256: Sha256


class CheckpointRef(FileRef):
    step: int = Field(ge=0, lt=2**31)


class Briefing(BaseModel):
    title: str
    spec: dict[str, Any]
    inputs: list[FileRef]
    checkpoints: list[CheckpointRef]  # newest first
    seconds_left: float | None = None
    # Seconds until a snapshot is due, and why, so that a limit holds even while the hub is out of reach.
    snapshot_in: tuple[float, Cause] | None = None
    environment: dict[str, str] = Field({}, repr=False)  # for the engine; never written to disk
    memory_setbacks: int = 0  # how many earlier attempts ran short of memory
    stored_events: int = 0


class Summary(BaseModel):
    """What the hub reads of a result's summary."""

    step: int | None = Field(None, ge=0, lt=2**31)  # that the kept weights are from
    validation_loss: float | None = Field(None, allow_inf_nan=False)  # the lowest, of a job that paused
    revision: str = Field("", max_length=64)  # of the student that was loaded
    rows_per_second: float | None = Field(None, ge=0)
    peak_memory_mib: Mib | None = None
    versions: dict[str, str] = {}
    notes: list[str] = []
    habits: Habits | None = None
    precision: Literal["", "bf16", "fp16", "fp32"] = ""  # in which it computed, in the end
    overflowed: bool = False  # it gave up fp16 for fp32
    check: Findings | None = None


class Result(BaseModel):
    """How the engine ended. `failed` would fail again anywhere; `crashed` is worth another attempt."""

    outcome: Literal["done", "snapshot", "failed", "crashed"]
    cause: str = Field("", max_length=32)
    detail: str = ""
    outputs: list[FileName] = []
    summary: dict[str, Any] = {}
    damaged_step: int | None = None  # a checkpoint that had the right hash and still could not be read


class Report(BaseModel):
    """An attempt's last word."""

    result: Result
    files: list[FileRef] = []
    events: int = 0


class UploadState(BaseModel):
    id: int
    state: Literal["receiving", "assembling", "stored", "damaged"]
    received: int
    sha256: str = ""
