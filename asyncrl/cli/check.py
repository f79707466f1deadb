"""`asyncrl check`: put an env's examination into words."""

import shlex
import textwrap
from collections.abc import Iterator, Sequence

from asyncrl.cli.process import open_console, run_interruptibly
from asyncrl.config.layers import Layer
from asyncrl.data.joint import is_joint, split_spaces
from asyncrl.data.spaces import Spaces
from asyncrl.errors import UsageError
from asyncrl.tools.advice import suggest_algorithms, suggest_settings
from asyncrl.tools.check import Examination, examine
from asyncrl.tools.findings import Findings, Problem


def run_check(layers: Sequence[Layer], flags: Sequence[str]) -> int:
    """`flags` are what `train` needs in order to build the same env."""

    async def check() -> int:
        examination = await examine(layers)
        findings, algorithms = examination.findings, {}
        problems = list(findings.problems)
        if findings.spaces:
            found = Spaces.restore(findings.spaces)
            console.print("\n".join(_describe(findings, found)), end="\n\n")
            try:
                algorithms = suggest_algorithms(examination, found)
            except UsageError as error:
                problems.append(Problem("suits no built-in algorithm as it is", str(error), True))
        for problem in sorted(problems, key=lambda problem: not problem.is_error):
            console.print(f"{'error' if problem.is_error else 'warning'}: it {problem.what}.")
            console.print(textwrap.indent(problem.remedy, "  "))
        if any(problem.is_error for problem in problems):
            return 1
        console.print("Nothing stands in the way of training." if problems else "No problem found.")
        console.print("\n".join(_advise(examination, algorithms, flags)))
        return 0

    with open_console(is_result=True) as console:
        return run_interruptibly(check)


def _describe(findings: Findings, found: Spaces) -> Iterator[str]:
    if is_joint(found.observation):
        agents = split_spaces(found)
        yield f"agents        {len(agents)}; these spaces are the first one's"
        found = next(iter(agents.values()))
    yield f"observations  {textwrap.shorten(str(found.observation), 300)}"
    yield f"actions       {textwrap.shorten(str(found.action), 300)}"
    yield f"played        {findings.steps:,} random steps, {findings.episodes:,} whole episodes"
    yield "time          " + ", ".join(
        f"{call} {_duration(findings.seconds[call])}"
        for call in ("start", "reset", "step")
        if call in findings.seconds
    )


def _advise(
    examination: Examination, algorithms: dict[str, str], flags: Sequence[str]
) -> Iterator[str]:
    yield "\nalgorithms    " + "; ".join(f"{name} ({why})" for name, why in algorithms.items())
    settings, reason = suggest_settings(examination)
    assignments = [f"{key}={value}" for key, value in settings.items()]
    yield f"settings      {', '.join(assignments)}. {reason}\n"
    more = [
        word
        for assignment in assignments
        if assignment not in flags
        for word in ("--set", assignment)
    ]
    yield shlex.join(["asyncrl", "train", *flags, *more])


def _duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:,.{int(seconds * scale < 10)}f} {unit}"
