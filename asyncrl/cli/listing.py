"""`asyncrl settings`: each setting's name, default and meaning."""

import re
import shutil
import textwrap
from collections.abc import Sequence

from asyncrl.config.layers import suggest_synonym
from asyncrl.config.reference import list_settings
from asyncrl.config.registry import find_algorithm, find_env
from asyncrl.errors import UsageError, suggest

_LINK = re.compile(r"\[([^]]+)\]\(([\w-]+\.md)[^)]*\)")  # To the manual, in Markdown.


def describe_settings(algo: str, env: str | None, wanted: Sequence[str]) -> str:
    """Return the text that lists an algorithm's settings, with the preset of `env` if it has one.

    `wanted` are the names of settings or sections. With none, all are listed.
    """
    found = find_env(env, stored=False) if env else None
    entries = list_settings(find_algorithm(algo, stored=False), found)
    chosen = [] if wanted else entries
    for name in wanted:
        matching = [entry for entry in entries if f".{name}." in f".{entry.name}."]
        if not matching:
            known = {part for entry in entries for part in (entry.name, *entry.name.split("."))}
            hint = suggest_synonym(name, known) or suggest(name, known)
            raise UsageError(f"{algo} has no setting or section '{name}'. {hint}")
        chosen += matching
    width = min(shutil.get_terminal_size().columns, 100)
    indent = " " * 4
    lines = []
    for entry in chosen:
        lines.append(f"{entry.name}={entry.default}")
        meaning = _LINK.sub(r"\1 (docs/\2)", entry.meaning)
        lines += textwrap.wrap(meaning, width, initial_indent=indent, subsequent_indent=indent)
    return "\n".join(lines)
