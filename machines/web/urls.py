from django.urls import path

from machines.web import views

urlpatterns = [
    path("machines/", views.machines, name="machines"),
    path("machines/<int:pk>/", views.machine, name="machine"),
    path("machines/<int:pk>/pause/", views.pause, name="pause-machine"),
    path("machines/<int:pk>/devices/<key>/", views.offer, name="offer-device"),
    path("machines/<int:pk>/revoke/", views.revoke, name="revoke-machine"),
    path("join-codes/<int:pk>/revoke/", views.revoke_code, name="revoke-code"),
    path("join/<slug:secret>", views.join, name="join"),
]
