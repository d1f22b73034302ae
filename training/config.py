"""Reads a round's config. The command line does so too, for how its files were read."""

import tomllib
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from nodeagent.protocol.errors import Refusal

Number = Annotated[int, Field(ge=0, lt=2**31)]
Numbers = Annotated[
    list[Number], BeforeValidator(lambda given: given.split() if isinstance(given, str) else given)
]


class Data(BaseModel):
    name: str = "a dataset"
    rows: int
    sha256: str  # of its rows' content
    mapping: dict[str, Any] = {}


class Split(BaseModel):
    """By the rows' numbers, from zero. It depended on all that the project had held out before."""

    left_out: Numbers = []
    validation: Numbers = []


class Config(BaseModel):
    model_config = ConfigDict(extra="allow")

    datasets: list[Data] = Field([], max_length=100)
    exam: Data | None = None
    continues: str = Field("", pattern="^[0-9a-f]*$")  # the SHA-256 of an adapter
    split: Split | None = None

    @property
    def settings(self) -> dict[str, Any]:
        """Fields of a new round."""
        return self.model_extra or {}


def read(text: str) -> Config:
    try:
        return Config.model_validate(tomllib.loads(text.removeprefix("\ufeff")))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise Refusal(f"The config is not TOML: {error}.", field="config") from None
    except ValidationError as error:
        problem = error.errors()[0]
        raise Refusal(
            f"In the config, {'.'.join(map(str, problem['loc']))}: {problem['msg']}.", field="config"
        ) from None
