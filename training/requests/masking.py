"""Takes e-mail addresses and phone numbers out of text. It goes by their look, so it misses some."""

import re
from typing import Any

EMAIL = re.compile(r"(?<![\w.+-])[\w.+-]{1,64}+@[\w-]{1,63}+(?:\.[\w-]{1,63}+){1,8}")
# With a country's code, an area's in brackets, a leading zero, or as North America writes them.
PHONE = re.compile(
    r"(?<![\w.+/-])(?:\+\d|\(\d{2,5}\)|0(?=\d)|(?:1[ .-])?(?=\d{3}[ .-]\d{3}[ .-]\d{4})\d)"
    r"(?:[ .-]?\(?\d\)?){6,14}(?![\w/-]|\.\d)"
)
DATE = re.compile(r"\d\d[ .-]\d\d[ .-]\d{4}")
STRUCTURE = ("role", "type", "id", "tool_call_id")


def masked(value: Any) -> Any:
    """Every text in a value of JSON."""
    if isinstance(value, str):
        return PHONE.sub(phone, EMAIL.sub("[e-mail]", value))
    if isinstance(value, dict):
        return {name: each if name in STRUCTURE else masked(each) for name, each in value.items()}
    return list(map(masked, value)) if isinstance(value, list) else value


def phone(found: re.Match[str]) -> str:
    return found[0] if DATE.match(found[0]) else "[phone]"
