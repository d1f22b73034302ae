from typing import Any

from django.contrib import admin
from django.contrib.auth.admin import UserAdmin as StockUserAdmin
from django.contrib.auth.models import Group
from django.contrib.auth.views import redirect_to_login
from django.db.models import OuterRef, Q, QuerySet, Subquery, Sum
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.urls import reverse
from django.utils.cache import add_never_cache_headers
from sesame.utils import get_query_string
from unfold.admin import ModelAdmin, TabularInline
from unfold.decorators import action
from unfold.forms import AdminPasswordChangeForm, UserChangeForm, UserCreationForm

from nodeagent.protocol import units
from nodeagent.protocol.errors import Refusal
from webapp.accounts import address
from webapp.accounts.models import ApiToken, User


def sign_in(request: HttpRequest, extra_context: Any = None) -> HttpResponse:
    """The admin has no sign-in of its own, which would be a second place to guess passwords."""
    if not request.user.is_authenticated:
        return redirect_to_login(request.GET.get("next", reverse("admin:index")))
    if not request.user.is_staff:
        raise Refusal("The admin is for staff.", 403)
    return redirect("admin:index")


admin.site.login = sign_in  # type: ignore[method-assign]
admin.site.unregister(Group)


class Tokens(TabularInline):
    model = ApiToken
    fields = readonly_fields = ["name", "created_at", "used_at"]
    max_num, hide_title = 0, True


class UserForm(UserChangeForm):
    def clean(self) -> dict[str, Any]:
        staff = User.objects.filter(is_staff=True, is_active=True)
        if list(staff.values_list("pk", flat=True)) == [self.instance.pk]:
            for name in ("is_staff", "is_active"):
                if not self.cleaned_data.get(name):
                    self.add_error(name, "The hub would have no staff left. Make someone else staff first.")
        return super().clean()


@admin.register(User)
class UserAdmin(StockUserAdmin, ModelAdmin):
    form = UserForm
    add_form = UserCreationForm
    change_password_form = AdminPasswordChangeForm
    list_display = ["username", "is_staff", "is_active", "storage", "last_login"]
    list_filter = ["is_staff", "is_active"]
    search_fields = ["username"]
    fieldsets = [(None, {"fields": ["username", "password", "is_active", "is_staff", "quota_gib"]})]
    inlines = [Tokens]
    actions = ["sign_in_link"]
    actions_list = ["invite"]

    def get_queryset(self, request: HttpRequest) -> QuerySet[User]:
        stored = Sum("files__received", filter=~Q(files__state="damaged"), default=0)
        logs = User.objects.filter(pk=OuterRef("pk")).annotate(logs=Sum("jobs__log_bytes", default=0))
        kept = User.objects.filter(pk=OuterRef("pk")).annotate(
            kept=Sum("projects__serving__kept_bytes", default=0)
        )
        beside = Subquery(logs.values("logs")) + Subquery(kept.values("kept"))
        return super().get_queryset(request).annotate(stored=stored + beside)

    def has_delete_permission(self, request: HttpRequest, obj: User | None = None) -> bool:
        """Promotions and others' attempts name a user for good. Deactivating one takes all their access."""
        return False

    @admin.display(ordering="stored")
    def storage(self, user: Any) -> str:
        return units.size(user.stored) + (f" of {units.size(user.quota_bytes)}" if user.quota_bytes else "")

    @action(description="Invite an owner")
    def invite(self, request: HttpRequest) -> HttpResponse:
        return redirect("invitations")

    @admin.action(description="Make sign-in links")
    def sign_in_link(self, request: HttpRequest, users: QuerySet[User]) -> HttpResponse:
        """For an owner with a new browser, whose name's tries a stranger keeps using up."""
        start = address.of(request) + reverse("sign-in-link")
        links = {user: start + get_query_string(user) for user in users.filter(is_active=True)}
        response = render(request, "accounts/links.html", {"links": links})
        add_never_cache_headers(response)
        return response
