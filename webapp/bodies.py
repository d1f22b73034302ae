"""Reads a request's JSON. What Python accepts and a database does not is stopped here, for every route."""

import json
import math
import re
from typing import Any

from django.conf import settings
from django.http import HttpRequest
from ninja.parser import Parser

from machines.models import Attempt, Machine
from nodeagent.protocol.errors import Refusal

NOT_TEXT = re.compile("[\0\ud800-\udfff]")


class Bodies(Parser):
    def parse_body(self, request: HttpRequest) -> Any:
        try:
            sent = json.loads(request.body)
        except RecursionError:
            raise too_deep() from None
        except ValueError as error:
            raise Refusal(f"The request's body is not JSON: {error}.") from None
        kept = storable(sent, settings.MAX_NESTING)
        # A machine passes on what an engine printed. It cannot mend that, and would send it again for ever.
        if kept != sent and not isinstance(getattr(request, "auth", None), Machine | Attempt):
            raise Refusal("The request holds a NUL character, half a surrogate pair, NaN or Infinity.")
        return kept


def storable(value: Any, levels: int) -> Any:
    if isinstance(value, str):
        return NOT_TEXT.sub("\ufffd", value)
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if not isinstance(value, dict | list):
        return value
    if not levels:
        raise too_deep()
    if isinstance(value, list):
        return [storable(each, levels - 1) for each in value]
    return {storable(key, 0): storable(each, levels - 1) for key, each in value.items()}


def too_deep() -> Refusal:
    return Refusal(f"A request's JSON may be nested at most {settings.MAX_NESTING} levels deep.")
