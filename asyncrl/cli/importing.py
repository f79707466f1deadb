"""What `import` does: make a run of a Stable-Baselines3 model, and say how to go on."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from asyncrl.cli.process import open_console, run_interruptibly
from asyncrl.config.layers import Layer
from asyncrl.importing.convert import import_with_layers


def run_import(file: Path, layers: Sequence[Layer]) -> int:
    """Import the model in `file`, and return the exit status."""

    async def convert() -> int:
        folder = shlex.quote(str(await import_with_layers(file, layers)))
        console.print(f"imported {file} as the run {folder}")
        console.print(f"to check it: asyncrl evaluate {folder}")
        console.print(f"to train on: asyncrl train --dir {folder} --stop steps=100000")
        return 0

    with open_console() as console:
        return run_interruptibly(convert)
