"""The sockets of pages, for members too."""

from machines import wake
from machines.web.page_socket import PageSocket


class ProjectSocket(PageSocket):
    """A page also hears of changes to the things of those who share a project with its reader."""

    def admit(self) -> list[str]:
        own = super().admit()
        owners = self.user.memberships.values_list("project__owner", flat=True) if own else []
        return own + [wake.group("owner", pk) for pk in sorted(set(owners))]

    def is_still_allowed(self) -> bool:
        return super().is_still_allowed() and self.admitted <= set(self.admit())
