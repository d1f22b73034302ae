from django.apps import AppConfig


class WebappConfig(AppConfig):
    name = "webapp"

    def ready(self) -> None:
        import webapp.celery  # noqa: F401  (here, since the client commands import this package without Django)
