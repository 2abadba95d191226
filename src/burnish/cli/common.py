"""Kinds of flag that several commands have."""

from typing import Annotated, Literal

from cyclopts import Parameter

Switch = Annotated[bool | None, Parameter(negative="", show_default=False)]
Count = Annotated[int | None, Parameter(metavar="N")]
Number = Annotated[float | None, Parameter(metavar="N")]
Text = Annotated[str | None, Parameter(metavar="TEXT")]
Texts = Annotated[list[str] | None, Parameter(metavar="TEXT", negative="", json_list=False)]
Json = Annotated[bool, Parameter(name="--json", negative="", show_default=False)]
Checkpoint = Annotated[Literal["best", "last"], Parameter(metavar="")]
ModelOrRun = Annotated[str, Parameter(name="MODEL_OR_RUN", metavar="")]
