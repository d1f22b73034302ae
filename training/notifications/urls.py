from django.urls import path

from training.notifications import views

urlpatterns = [
    path("notifications/", views.notifications, name="notifications"),
    path("notifications/<int:pk>/test/", views.test, name="test-destination"),
    path("notifications/<int:pk>/remove/", views.remove, name="remove-destination"),
]
