"""Spots text that looks like a key or a password, which a model could learn to repeat."""

import re

# Each begins with a literal, which `re` finds many times faster than it tries one alternation.
PATTERNS = [
    re.compile(pattern, re.ASCII)
    for pattern in (
        r"sk-(?<!\wsk-)(?=[\w-]{0,200}\d)[\w-]{20}",  # OpenAI, Anthropic
        r"_live_(?<=[sr]k_live_)\w{20}",  # Stripe
        r"hf_[A-Za-z0-9]{30}",
        r"gh[pousr]_[A-Za-z0-9]{30}",
        r"github_pat_\w{30}",
        r"glpat-[\w-]{20}",
        r"A[KS]IA[A-Z0-9]{16}\b",  # AWS
        r"AIza[\w-]{35}",  # Google
        r"xox[abprs]-[\w-]{10}",  # Slack
        r"eyJ[\w-]{10,200}\.eyJ[\w-]{10}",  # JSON Web Token
        r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY",
        r"Bearer (?=[\w.-]{0,200}\d)[\w.-]{24}",
        r"://[^\s/:@]{1,64}:[^\s/@]{4,64}@",  # a password in an address
        r"assword[\"']? ?[:=] ?[\"']?(?=[^\s\"'(]{0,64}\d)[^\s\"'(]{8}",
    )
]
HIDDEN = "(hidden: it looks like a secret)"


def has_secret(text: str) -> bool:
    return any(pattern.search(text) for pattern in PATTERNS)
