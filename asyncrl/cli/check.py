"""`asyncrl check`: try an env, and print what was found and how to train on it."""

import shlex
import textwrap
from collections.abc import Iterator, Sequence

from asyncrl.cli.process import open_console, run_interruptibly
from asyncrl.config.layers import Layer
from asyncrl.data.joint import is_joint, split_spaces
from asyncrl.data.spaces import Spaces
from asyncrl.errors import UsageError
from asyncrl.tools.advice import algorithm_settings, suggest_algorithms, suggest_settings
from asyncrl.tools.check import CheckResult, check_env
from asyncrl.tools.problems import Problem
from asyncrl.tools.trial import Findings


def run_check(layers: Sequence[Layer], flags: Sequence[str]) -> int:
    """Check the env, and return the exit status: 1 if anything stands in the way of training.

    `flags` are what `train` needs in order to build the same env.
    """

    async def check() -> int:
        result = await check_env(layers)
        findings = result.findings
        algorithms = {}
        problems = list(findings.problems)
        if findings.spaces:
            spaces = Spaces.restore(findings.spaces)
            console.print("\n".join(_describe(findings, spaces)), end="\n\n")
            try:
                algorithms = suggest_algorithms(result, spaces)
            except UsageError as error:
                what = "suits no built-in algorithm as it is"
                problems.append(Problem(what, str(error), is_error=True))
        for problem in sorted(problems, key=lambda problem: not problem.is_error):
            console.print(f"{'error' if problem.is_error else 'warning'}: it {problem.what}.")
            console.print(textwrap.indent(problem.remedy, "  "))
        if any(problem.is_error for problem in problems):
            return 1
        console.print("Nothing stands in the way of training." if problems else "No problem found.")
        console.print("\n".join(_advise(result, algorithms, flags)))
        return 0

    with open_console(is_result=True) as console:
        return run_interruptibly(check)


def _describe(findings: Findings, spaces: Spaces) -> Iterator[str]:
    """Yield the lines about the env's spaces, and how long its calls took."""
    if is_joint(spaces.observation):
        agents = split_spaces(spaces)
        yield f"agents        {len(agents)}; these spaces are the first one's"
        spaces = next(iter(agents.values()))
    yield f"observations  {textwrap.shorten(str(spaces.observation), 300)}"
    yield f"actions       {textwrap.shorten(str(spaces.action), 300)}"
    yield f"played        {findings.steps:,} random steps, {findings.episodes:,} whole episodes"
    yield "time          " + ", ".join(
        f"{call} {_duration(findings.seconds[call])}"
        for call in ("start", "reset", "step")
        if call in findings.seconds
    )


def _advise(result: CheckResult, algorithms: dict[str, str], flags: Sequence[str]) -> Iterator[str]:
    """Yield the lines of advice. The last is a command that follows it."""
    yield "\nalgorithms    " + "; ".join(f"{name} ({why})" for name, why in algorithms.items())
    settings, reason = suggest_settings(result)
    assignments = [f"{key}={value}" for key, value in settings.items()]
    yield f"settings      {', '.join(assignments)}. {reason}\n"
    command = ["asyncrl", "train", *flags]
    chosen = algorithm_settings(result, next(iter(algorithms)))
    for assignment in [*(f"{key}={value}" for key, value in chosen.items()), *assignments]:
        if assignment not in flags:
            command += ["--set", assignment]
    yield shlex.join(command)


def _duration(seconds: float) -> str:
    """Format a duration in the unit that suits it, with a decimal only if it is under 10."""
    if seconds >= 1:
        amount, unit = seconds, "s"
    elif seconds >= 1e-3:
        amount, unit = seconds * 1e3, "ms"
    else:
        amount, unit = seconds * 1e6, "µs"
    decimals = 1 if amount < 10 else 0
    return f"{amount:,.{decimals}f} {unit}"
