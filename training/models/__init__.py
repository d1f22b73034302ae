from training.models.askings import Asking, Reply
from training.models.datasets import Dataset, Edit
from training.models.endpoints import Endpoint
from training.models.exams import Choice, Exam, Mark, Sitting
from training.models.exports import Export, Publication
from training.models.members import Member
from training.models.notifications import AllowedService, Delivery, Destination, Notice
from training.models.projects import Project, Promotion
from training.models.requests import Forgotten, KeptRequest, Schedule
from training.models.round_jobs import RoundJob
from training.models.rounds import Candidate, Decline, Guarding, Round, Sides
from training.models.serving import AppToken, Replica, Serving, Traffic
from training.models.trials import Entry, Trial
from training.models.tunings import Tuning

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
    "Edit",
    "Endpoint",
    "Entry",
    "Exam",
    "Export",
    "Forgotten",
    "Guarding",
    "KeptRequest",
    "Mark",
    "Member",
    "Notice",
    "Project",
    "Promotion",
    "Publication",
    "Replica",
    "Reply",
    "Round",
    "RoundJob",
    "Schedule",
    "Serving",
    "Sides",
    "Sitting",
    "Traffic",
    "Trial",
    "Tuning",
]
