"""The Celery application."""

import logging
import os
from typing import Any

from celery import Celery
from kombu.exceptions import OperationalError

logger = logging.getLogger(__name__)


class Tasks(Celery):
    def send_task(self, name: str, *args: Any, **options: Any) -> Any:
        """A task that cannot be sent fails nothing: the sweep finds its work once the broker is back."""
        try:
            return super().send_task(name, *args, **options)
        except OperationalError as error:
            logger.warning("%s waits, since the broker does not answer: %s", name, error)
            return None


os.environ.setdefault("DJANGO_SETTINGS_MODULE", "webapp.settings")
app = Tasks("roundhouse")
app.config_from_object("django.conf:settings", namespace="CELERY")
app.autodiscover_tasks()
app.set_default()
