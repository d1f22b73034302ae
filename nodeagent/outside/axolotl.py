"""The callback as an Axolotl plugin."""

from pathlib import Path
from typing import Any

from axolotl.integrations.base import BasePlugin
from pydantic import BaseModel

from nodeagent.outside.callback import RoundhouseCallback


class RoundhouseArgs(BaseModel):
    roundhouse_project: str | None = None  # the name of `output_dir`, if left out
    roundhouse_data: str | list[str] | None = None
    roundhouse_exam: str | None = None
    roundhouse_system: str | None = None


class RoundhousePlugin(BasePlugin):
    def get_input_args(self) -> str:
        return f"{__name__}.RoundhouseArgs"

    def add_callbacks_post_trainer(self, cfg: Any, trainer: Any) -> list[RoundhouseCallback]:
        callback = RoundhouseCallback(
            cfg.roundhouse_project or Path(cfg.output_dir).resolve().name,
            data=cfg.roundhouse_data,
            exam=cfg.roundhouse_exam,
            system=cfg.roundhouse_system or "",
            student=cfg.base_model,
            revision=cfg.revision_of_model or "",
        )
        return [callback]
