from django.urls import path

from training.chat import views

urlpatterns = [
    path("projects/<int:pk>/playground/", views.playground_page, name="playground"),
    path("v1/chat/completions", views.complete, name="chat-completions"),
    path("v1/models", views.models),
    path("v1/models/<path:name>", views.model),
    path("v1/<path:name>", views.unknown),
]
