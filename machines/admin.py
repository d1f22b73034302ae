from typing import Any

from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest
from django.utils import timezone
from unfold.admin import ModelAdmin

from machines.fleet import joining
from machines.launchers import launching
from machines.models import Launch, Machine


class ReadOnlyAdmin(ModelAdmin):
    named_by: tuple[str, str] | None = None  # the fields that OWNER/NAME stands for
    numbered: dict[str, str] = {}  # the field that "round 2" stands for, by its first word

    def get_search_results(self, request: HttpRequest, rows: QuerySet, term: str) -> tuple[QuerySet, bool]:
        """Finds things by what the hub's pages call them, too."""
        word, _, number = " ".join(term.lower().split()).partition(" ")
        if word in self.numbered and number.isdecimal():
            return rows.filter(**{self.numbered[word]: int(number[:18])}), False
        found, repeats = super().get_search_results(request, rows, term)
        owner, slash, name = term.strip().partition("/")
        if slash and self.named_by:
            found |= rows.filter(
                **{f"{self.named_by[0]}__iexact": owner, f"{self.named_by[1]}__istartswith": name}
            )
        return found, repeats

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False


@admin.register(Machine)
class MachineAdmin(ReadOnlyAdmin):
    list_display = ["name", "owner", "kind", "state", "shared", "trusted", "seen_at"]
    list_filter = ["kind", "owner"]
    search_fields = ["name", "owner__username"]
    named_by = ("owner__username", "name")
    fields = ["name", "owner", "kind", "state", "created_at", "seen_at", "revoked_at", "inventory"]
    actions = ["trust", "distrust", "revoke"]

    def get_queryset(self, request: HttpRequest) -> QuerySet[Machine]:
        return Machine.objects.listed().with_devices()

    @admin.action(description="Trust its sittings")
    def trust(self, request: HttpRequest, machines: QuerySet[Machine], trusted: bool = True) -> None:
        for machine in machines:
            Machine.objects.filter(pk=machine.pk).update(trusted=trusted)
            self.message_user(request, f"{machine} is {'no longer ' * (not trusted)}trusted.")

    @admin.action(description="Trust it no longer")
    def distrust(self, request: HttpRequest, machines: QuerySet[Machine]) -> None:
        self.trust(request, machines, trusted=False)

    @admin.action(description="Revoke")
    def revoke(self, request: HttpRequest, machines: QuerySet[Machine]) -> None:
        for machine in machines:
            joining.revoke(machine)
            self.message_user(request, f"{machine} is revoked.")


@admin.register(Launch)
class LaunchAdmin(ReadOnlyAdmin):
    list_display = ["name", "owner", "machine_type", "state", "reason", "created_at", "ended_at"]
    list_filter = ["state", "owner"]
    list_select_related = ["owner"]
    search_fields = ["name", "owner__username"]
    numbered = {"launch": "pk"}
    fields = [*list_display, "news", "machine", "price", "seconds_allowed"]
    actions = ["stop"]

    @admin.action(description="Stop")
    def stop(self, request: HttpRequest, launches: QuerySet[Launch]) -> None:
        for launch in launches:
            launching.stop_for_owner(launch, timezone.now(), "Stopped by staff.")
            self.message_user(request, f"Launch {launch.pk} is being ended.")
