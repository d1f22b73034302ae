from importlib import import_module

from django.apps import AppConfig

WITH_CHORES = [
    "asking.jobs",
    "chat.serving",
    "datasets.editing",
    "datasets.importing",
    "exams.labels",
    "exports.publishing",
    "exports.removal",
    "notifications.noticing",
    "requests.datasets",
    "rounds.preparing",
    "rounds.searching",
    "schedules",
    "trials",
    "tunings",
]


class TrainingConfig(AppConfig):
    name = "training"

    def ready(self) -> None:
        from machines.jobs import kinds
        from training.job_kinds import KINDS

        kinds.register(KINDS)
        for module in WITH_CHORES:
            import_module(f"training.{module}")
