"""The one error type for what a person can mend."""

import errno

DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


class Refusal(Exception):
    """A sentence that says what is wrong and how to mend it. Every front end shows it as it is."""

    status = 400

    def __init__(self, sentence: str, status: int | None = None) -> None:
        super().__init__(sentence)
        self.status = status or self.status
