from django.contrib.auth.views import LogoutView
from django.urls import path

from webapp.accounts import views
from webapp.accounts.signing_in import remembering

urlpatterns = [
    path("setup/<secret>/", remembering(views.setup), name="setup"),
    path("invitation/<secret>/", remembering(views.invitation), name="invitation"),
    path("sign-in/", remembering(views.SignIn.as_view()), name="sign-in"),
    path("sign-in/link/", remembering(views.SignInByLink.as_view()), name="sign-in-link"),
    path("sign-out/", LogoutView.as_view(), name="sign-out"),
    path("account/", views.account, name="account"),
    path("account/password/", views.password, name="password"),
    path("account/tokens/<int:pk>/revoke/", views.revoke_token, name="revoke-token"),
    path("invitations/", views.invite, name="invitations"),
    path("invitations/<int:pk>/revoke/", views.revoke_invitation, name="revoke-invitation"),
    path("public-url/", views.public_url, name="public-url"),
]
