from django.contrib import admin
from django.db import connection
from django.http import HttpRequest, HttpResponse
from django.urls import include, path

from webapp.api import api


def health(request: HttpRequest) -> HttpResponse:
    connection.ensure_connection()
    return HttpResponse("ok\n", content_type="text/plain")


urlpatterns = [
    path("healthz", health),
    path("api/v1/", api.urls),
    path("admin/", admin.site.urls),
    path("", include("webapp.accounts.urls")),
    path("", include("machines.web.urls")),
    path("", include("training.web.urls")),
]
