"""What the search and the process of one run tell each other, through files."""

from pathlib import Path
from typing import Any, Literal

import pydantic


class RunFiles:
    def __init__(self, folder: Path) -> None:
        self.request, self.response = folder / "request.json", folder / "response.json"
        self.stdout, self.stderr = folder / "stdout", folder / "stderr"
        self.snapshot = folder / "snapshot"


class Request(pydantic.BaseModel):
    forced: str | None = None
    """The behavior to run under. Without one, the script runs as it is."""
    replacing: str | None = None
    """The script's own behavior. Scopes that name its version get the forced one."""
    in_returnn: bool = False
    in_rfpad: bool = False


class HistoryUse(pydantic.BaseModel):
    """How a run used one toolkit's flags."""

    behavior: str
    reads: list[str]
    runs_in: Literal["returnn", "rfpad", "setting"]
    """The real RETURNN, rfpad's ops, or a toolkit with a `Setting` of its own."""
    registry: dict[str, Any] | None = None
    """For a search that cannot import the toolkit."""
    pins: dict[str, Any] = {}
    """The flags that a config sets, also those at their default."""

    @property
    def history(self) -> str:
        return self.behavior.partition(":")[0]


class Response(pydantic.BaseModel):
    failure: str | None = None
    model_calls: int = 0
    histories: list[HistoryUse] = []
    doubts: list[str] = []
