"""`manage.py runserver`, with Daphne and the embedded Celery worker, so that jobs run in development too."""

from daphne.management.commands import runserver

from webapp.server.embedded import EmbeddedServer


class Command(runserver.Command):
    server_cls = EmbeddedServer
