from training.models.datasets import Dataset
from training.models.exams import Exam, Sitting
from training.models.exports import Export
from training.models.notifications import AllowedService, Delivery, Destination, Notice
from training.models.projects import Project, Promotion
from training.models.rounds import Candidate, Entry, Round, Trial

__all__ = [
    "AllowedService",
    "Candidate",
    "Dataset",
    "Delivery",
    "Destination",
    "Entry",
    "Exam",
    "Export",
    "Notice",
    "Project",
    "Promotion",
    "Round",
    "Sitting",
    "Trial",
]
