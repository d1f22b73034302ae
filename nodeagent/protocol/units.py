"""Numbers as people read them, the same on pages, in logs and in a terminal. Unknown is a dash."""

DASH = "–"
Amount = float | str | None  # a template passes "" for what is missing


def size(value: Amount) -> str:
    if not isinstance(value, int | float):
        return DASH
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if value < 1024 or unit == "GiB":
            break
        value /= 1024
    return f"{value:,.{0 if unit == 'bytes' or value >= 100 else 1}f} {unit}"


def mib(value: Amount) -> str:
    return size(value * 2**20) if isinstance(value, int | float) else DASH


def duration(seconds: Amount) -> str:
    if not isinstance(seconds, int | float):
        return DASH
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


def percent(share: Amount) -> str:
    return f"{share:.1%}" if isinstance(share, int | float) else DASH


def number(value: Amount, spec: str = ",.0f") -> str:
    return format(value, spec) if isinstance(value, int | float) else DASH


def many(count: int, one: str, several: str = "") -> str:
    """`many(n, "row")`, or with a verb, `many(n, "row is", "rows are")`."""
    return f"{count:,} {one if count == 1 else several or one + 's'}"


def money(value: Amount) -> str:
    """In whatever currency the owner gave prices."""
    return "under 0.01" if isinstance(value, int | float) and 0 < value < 0.005 else number(value, ",.2f")


def price(value: Amount) -> str:
    """What an owner has typed, such as a price or a cap, with none of its digits lost."""
    whole, _, fraction = number(value, ",.6f").partition(".")
    return f"{whole}.{fraction.rstrip('0'):0<2}" if fraction else whole


def count(value: Amount) -> str:
    """Of parameters: 135M, 1.7B."""
    if not isinstance(value, int | float):
        return DASH
    if value >= 1e9:
        return f"{value / 1e9:.1f}B"
    return f"{value / 1e6:.0f}M" if value >= 1e6 else f"{value:,.0f}"


def score(value: Amount, unit: str = "") -> str:
    """A score with no unit is a share."""
    return f"{value:.3f} {unit}" if unit and isinstance(value, int | float) else percent(value)
