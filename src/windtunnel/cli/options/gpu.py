"""The options that name a card."""

from pathlib import Path
from typing import Annotated

import typer

from windtunnel.core.hardware import all_gpus


def complete_gpu(incomplete: str) -> list[str]:
    return [card.id for card in all_gpus() if card.id.startswith(incomplete.lower())]


GpuOption = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="The card, from `windtunnel gpus`. Default: h100.", autocompletion=complete_gpu),
]
GpuFileOption = Annotated[Path | None, typer.Option(metavar="FILE", help="Describes a card which the catalog lacks.")]
