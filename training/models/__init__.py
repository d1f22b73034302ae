from training.models.askings import Asking, Reply
from training.models.datasets import Dataset
from training.models.endpoints import Endpoint
from training.models.exams import Choice, Exam, Mark, Sitting
from training.models.exports import Export
from training.models.notifications import AllowedService, Delivery, Destination, Notice
from training.models.projects import Project, Promotion
from training.models.requests import Forgotten, KeptRequest, Schedule
from training.models.round_jobs import RoundJob
from training.models.rounds import Candidate, Decline, Round
from training.models.serving import AppToken, Replica, Serving, Traffic
from training.models.trials import Entry, Trial

__all__ = [
    "AllowedService",
    "AppToken",
    "Asking",
    "Candidate",
    "Choice",
    "Dataset",
    "Decline",
    "Delivery",
    "Destination",
    "Endpoint",
    "Entry",
    "Exam",
    "Export",
    "Forgotten",
    "KeptRequest",
    "Mark",
    "Notice",
    "Project",
    "Promotion",
    "Replica",
    "Reply",
    "Round",
    "RoundJob",
    "Schedule",
    "Serving",
    "Sitting",
    "Traffic",
    "Trial",
]
