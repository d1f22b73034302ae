"""What a `chat` job is asked for."""

from typing import Literal

from pydantic import BaseModel

from nodeagent.protocol.specs import Student


class ChatSpec(BaseModel):
    kind: Literal["chat"] = "chat"
    student: Student
