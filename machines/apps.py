from django.apps import AppConfig


class MachinesConfig(AppConfig):
    name = "machines"

    def ready(self) -> None:
        import machines.tasks  # registers the chores
        import machines.web.signing_out  # noqa: F401  (closes sockets when a user or session changes)
