from django.apps import AppConfig


class MachinesConfig(AppConfig):
    name = "machines"

    def ready(self) -> None:
        import machines.tasks  # noqa: F401  (registers the chores)
