from django.http import HttpRequest, HttpResponse
from django.urls import path
from django.views.decorators.http import require_safe

from machines.fleet import bundle


@require_safe
def wheel(request: HttpRequest) -> HttpResponse:
    """Open to all: pip would need a token in the URL, and the wheel holds only Roundhouse's own code."""
    return HttpResponse(bundle.wheel(), content_type="application/zip", headers={"Cache-Control": "no-cache"})


urlpatterns = [path(bundle.WHEEL_NAME, wheel, name="wheel")]
