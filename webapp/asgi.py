"""The ASGI application: Django for HTTP, Channels for sockets."""

import os

from django.core.asgi import get_asgi_application

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "webapp.settings")
http = get_asgi_application()

from channels.auth import AuthMiddlewareStack  # noqa: E402  (these need Django's apps loaded)
from channels.routing import ProtocolTypeRouter, URLRouter  # noqa: E402
from django.urls import path, re_path  # noqa: E402

from machines.web.machine_socket import MachineSocket  # noqa: E402
from machines.web.page_socket import NoSocket  # noqa: E402
from training.web.project_socket import ProjectSocket  # noqa: E402
from training.web.round_socket import RoundSocket  # noqa: E402
from webapp.direct import Direct  # noqa: E402

sockets: list = [
    path("ws/machine/", MachineSocket.as_asgi()),  # type: ignore[arg-type]
    path("ws/page/", AuthMiddlewareStack(ProjectSocket.as_asgi())),  # type: ignore[arg-type]
    path("ws/rounds/<int:pk>/", AuthMiddlewareStack(RoundSocket.as_asgi())),  # type: ignore[arg-type]
    re_path("", NoSocket.as_asgi()),  # type: ignore[arg-type]
]
application = ProtocolTypeRouter({"http": Direct(http), "websocket": URLRouter(sockets)})
