"""`check`: try an env, and report what was found and how to train on it."""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from asyncrl.config.layers import Layer
from asyncrl.config.sources import read_config
from asyncrl.data.joint import is_joint, split_spaces
from asyncrl.data.spaces import Spaces
from asyncrl.errors import UsageError
from asyncrl.safe_text import safe_text
from asyncrl.tools.advice import algorithm_settings, suggest_algorithms, suggest_settings
from asyncrl.tools.check import check_env
from asyncrl.tools.problems import Problem
from asyncrl.tools.trial import Findings


@dataclass(frozen=True, repr=False)
class CheckReport:
    """What `check` found. Print it."""

    problems: list[Problem]
    """The errors, and then the warnings."""
    settings: dict[str, Any]
    """Those that it suggests for `train`, by dotted name. With an error, there are none."""
    text: str

    @property
    def can_train(self) -> bool:
        """Whether nothing stands in the way of training."""
        return not any(problem.is_error for problem in self.problems)

    def __repr__(self) -> str:
        return self.text


async def check(
    env: Any = None, *, config: str | Path | None = None, **settings: Any
) -> CheckReport:
    """Play an env at random in another process, and report its problems and how to train on it."""
    files = [] if config is None else [read_config(config)]
    given = settings if env is None else settings | {"env": env}
    return await make_report([*files, Layer("the arguments", given)])


async def make_report(given: Sequence[Layer]) -> CheckReport:
    """Do what `check` does, for settings in layers."""
    result = await check_env(given)
    findings = result.findings
    lines: list[str] = []
    algorithms = {}
    problems = list(findings.problems)
    if findings.spaces:
        spaces = Spaces.restore(findings.spaces)
        lines += [*_describe(findings, spaces), ""]
        try:
            algorithms = suggest_algorithms(result, spaces)
        except UsageError as error:
            what = "suits no built-in algorithm as it is"
            problems.append(Problem(what, str(error), is_error=True))
    problems.sort(key=lambda problem: not problem.is_error)
    for problem in problems:
        lines.append(f"{'error' if problem.is_error else 'warning'}: it {problem.what}.")
        lines.append(textwrap.indent(problem.remedy, "  "))
    suggested = {}
    if not any(problem.is_error for problem in problems):
        settings, reason = suggest_settings(result)
        suggested = algorithm_settings(result, next(iter(algorithms))) | settings
        lines += [
            "Nothing stands in the way of training." if problems else "No problem found.",
            "",
            "algorithms    " + "; ".join(f"{name} ({why})" for name, why in algorithms.items()),
            f"settings      {', '.join(f'{k}={v}' for k, v in settings.items())}. {reason}",
        ]
    return CheckReport(problems, suggested, safe_text("\n".join(lines)))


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
