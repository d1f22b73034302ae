from training.models.datasets import Dataset
from training.models.exams import Exam, Sitting
from training.models.projects import Project, Promotion
from training.models.rounds import Candidate, Entry, Round, Trial

__all__ = ["Candidate", "Dataset", "Entry", "Exam", "Project", "Promotion", "Round", "Sitting", "Trial"]
