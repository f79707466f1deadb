"""`asyncrl check`: print the report on an env, and a command that follows its advice."""

import shlex
from collections.abc import Sequence

from asyncrl.cli.process import open_console, run_interruptibly
from asyncrl.config.layers import Layer
from asyncrl.tools.check_report import make_report


def run_check(layers: Sequence[Layer], flags: Sequence[str]) -> int:
    """Check the env, and return the exit status: 1 if anything stands in the way of training.

    `flags` are what `train` needs in order to build the same env.
    """

    async def check() -> int:
        report = await make_report(layers)
        console.print(report.text)
        if not report.can_train:
            return 1
        command = ["asyncrl", "train", *flags]
        for key, value in report.settings.items():
            assignment = f"{key}={'true' if value is True else value}"
            if assignment not in flags:
                command += ["--set", assignment]
        console.print(f"\n{shlex.join(command)}")
        return 0

    with open_console(is_result=True) as console:
        return run_interruptibly(check)
