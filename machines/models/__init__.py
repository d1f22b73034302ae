from machines.models.files import Claim, StoredFile
from machines.models.fleet import Device, JoinCode, Machine, MachineLine
from machines.models.jobs import Attempt, Event, Job, JobFile

__all__ = [
    "Attempt",
    "Claim",
    "Device",
    "Event",
    "Job",
    "JobFile",
    "JoinCode",
    "Machine",
    "MachineLine",
    "StoredFile",
]
