"""What an owner chooses when a file does not speak for itself."""

from pydantic import BaseModel

from nodeagent.protocol.errors import Refusal


class Mapping(BaseModel):
    """Empty means not chosen. A column that is both prompt and answer holds the whole row."""

    prompt_column: str = ""
    answer_column: str = ""
    group_column: str = ""
    input_column: str = ""  # follows the prompt after a blank line, as Alpaca's `input` does
    sheet: str = ""


class UnclearShape(Refusal):
    """Choosing among `columns` would mend it."""

    def __init__(self, sentence: str, columns: list[str]) -> None:
        super().__init__(sentence)
        self.columns = columns
