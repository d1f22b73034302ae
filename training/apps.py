from importlib import import_module

from django.apps import AppConfig


class TrainingConfig(AppConfig):
    name = "training"

    def ready(self) -> None:
        for module in ("datasets.importing", "rounds.preparing", "rounds.endings", "trials"):
            import_module(f"training.{module}")  # each registers its chores and handlers
