"""Write the reference page from the classes of settings: python docs/make_reference.py"""

from pathlib import Path

from asyncrl.algorithms import BUILT_IN
from asyncrl.config.reference import Entry, list_settings
from asyncrl.config.registry import find_algorithm

PAGE = Path(__file__).with_name("reference.md")
HEAD = """# Every setting

<!-- Edit the fields' docstrings, and then run docs/make_reference.py. -->

`asyncrl settings --algo dqn --env CartPole-v1` prints the same, with that env's preset applied.
[Commands and settings](settings.md) says how to give them. A default of `null` is unset.
[Samplers](agents.md#sampling), [guests](clusters.md#a-guest), [`serve`](deployment.md#serving),
[deployments](deployment.md#a-deployment) and agents that learn from
[sequences](replay.md#samples) have a few more.
"""
PAGES = {
    "init": "agents.md#starting-from-another-run",
    "model": "models.md#models",
    "inference": "architecture.md#links-and-placement",
    "replay": "replay.md#replay",
    "learner": "architecture.md#links-and-placement",
    "eval": "data.md#evaluation",
    "report": "agents.md#reports-and-sinks",
    "monitor": "data.md#monitoring",
    "record": "data.md#recording",
    "faults": "faults.md",
    "cluster": "clusters.md",
    "simulators": "simulators.md",
    "self_play": "self-play.md",
    "every": "formats.md",
}


def table(title: str, link: str, entries: list[Entry]) -> str:
    rows = [f"| `{entry.name}` | `{entry.default}` | {entry.meaning} |\n" for entry in entries]
    head = (
        f"## {title}\n\n[More about these]({link}).\n\n| key | default | meaning |\n|---|---|---|\n"
    )
    return head + "".join(rows)


def render() -> str:
    shared, sections = list_settings(), {}
    for entry in shared:
        section, dot, _ = entry.name.partition(".")
        sections.setdefault(section if dot else "", []).append(entry)
    parts = [HEAD, table("The run", "settings.md", sections.pop(""))]
    parts += [table(f"`{name}`", PAGES[name], entries) for name, entries in sections.items()]
    for name in BUILT_IN:
        entries = list_settings(find_algorithm(name, stored=False))
        own = [entry for entry in entries if entry not in shared and entry.name != "algo"]
        parts.append(table(name.upper(), f"algorithms.md#{name}", own))
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(render(), "utf-8")
