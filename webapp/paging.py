"""How the API's long lists are cut into pages."""

from ninja import Field
from ninja.pagination import LimitOffsetPagination


class Bounded(LimitOffsetPagination):
    """ninja's own takes any offset, even one that the database cannot."""

    class Input(LimitOffsetPagination.Input):
        offset: int = Field(0, ge=0, lt=2**31)
