"""Read text as JSON or YAML 1.2, within limits that hold before any alias is expanded."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from ruamel.yaml import YAML
from ruamel.yaml.composer import Composer
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

from asyncrl.config.layers import MAX_DEPTH
from asyncrl.errors import UsageError

MAX_EXPANDED = 1 << 20
"""Characters, with one for each value, that a document may come to with its aliases written out."""
_LONGEST_WITH_LINES = 1 << 14  # Errors in longer JSON don't give their line.
# What to tell the user, by a phrase in the YAML parser's complaint.
_REMEDIES = {
    "'\\t'": " Use spaces.",
    "but got '{'": " Within braces or brackets, put ${env:NAME} in quotes.",
    "another document": " Remove the --- line, or give each part as a --config of its own.",
    "'`'": " Remove the ``` lines.",
    "mapping values": " Look for a missing space after a colon, or a comment with no #, above it.",
    "duplicate key": " Keep one of the two.",
    "unacceptable character": " Save it as UTF-8.",
}

Lines = dict[tuple[str, ...], int]


@dataclass(frozen=True)
class Document:
    """What a text of JSON or YAML holds, and where in it."""

    value: Any
    lines: Lines
    """The line of each key, by its path."""


class _Extent(NamedTuple):
    """How large a node of YAML is, with its aliases written out."""

    size: int
    """Its characters, and one more for each value."""
    height: int
    """The levels of nesting within it."""


class _TooDeep(Exception):
    """The composer has met a node that is nested over `MAX_DEPTH` deep."""


class _Composer(Composer):
    """Gives up at the first node that is too deep, before the rest of the text is scanned."""

    _open_nodes = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self._open_nodes > MAX_DEPTH:
            raise _TooDeep
        self._open_nodes += 1
        node = super().compose_node(parent, index)
        self._open_nodes -= 1
        return node


class _Constructor(SafeConstructor):
    """Adds `!tuple`, and leaves what looks like a date as text, as YAML 1.2 does."""

    def construct_text(self, node: Node) -> str:
        """Join the two escapes in which JSON, and so much YAML, writes one character."""
        text: str = self.construct_yaml_str(node)
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


_Constructor.add_constructor("!tuple", lambda by, node: tuple(by.construct_sequence(node, True)))
_Constructor.add_constructor("tag:yaml.org,2002:timestamp", _Constructor.construct_text)
_Constructor.add_constructor("tag:yaml.org,2002:str", _Constructor.construct_text)


def parse(text: str | bytes, source: str) -> Document:
    """Read what is JSON as JSON, and all else as YAML. `source` names the text in errors."""
    try:
        value = json.loads(text, object_pairs_hook=_unique)
    except RecursionError:
        raise _too_large(source) from None
    except ValueError:
        return _parse_yaml(text, source)
    _check_depth(value, source)
    return Document(value, _find_json_lines(text, source))


def _find_json_lines(text: str | bytes, source: str) -> Lines:
    """Return the line of each key in a text of JSON, if that can be found cheaply.

    Only the YAML parser tells of lines. It is slow, and can't read all JSON.
    """
    if len(text) <= _LONGEST_WITH_LINES:
        with suppress(YAMLError):
            return _find_lines(YAML(typ="safe", pure=True).compose(text), source)
    return {}


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Make a dict of a JSON object. A repeated key is left to YAML, whose error gives the line."""
    values = dict(pairs)
    if len(values) < len(pairs):
        raise ValueError("duplicate key")
    return values


def _parse_yaml(text: str | bytes, source: str) -> Document:
    yaml = YAML(typ="safe", pure=True)
    yaml.Composer = _Composer
    yaml.Constructor = _Constructor
    try:
        root = yaml.compose(text)
        if root is None:
            return Document(None, {})
        _measure(root, 0, {}, source)
        lines = _find_lines(root, source)
        return Document(yaml.constructor.construct_document(root), lines)
    except UsageError:
        raise
    except _TooDeep:
        raise _too_large(source) from None
    except (YAMLError, ValueError, TypeError, LookupError) as error:
        raise _not_valid(source, error) from None


def _not_valid(source: str, error: Exception) -> UsageError:
    """Put the YAML parser's complaint into plain words, with its place and any remedy."""
    problem = " ".join(str(getattr(error, "problem", None) or error).split())
    mark = getattr(error, "problem_mark", None)
    where = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
    remedy = next((text for phrase, text in _REMEDIES.items() if phrase in problem), "")
    problem = problem.partition(" with value ")[0].replace("character '\\t'", "a tab")
    problem = problem.removesuffix(" that cannot start any token").removeprefix("but ")
    return UsageError(f"{source} is not valid YAML or JSON{where}: {problem}.{remedy}")


def _measure(node: Node, depth: int, known: dict[int, _Extent], source: str) -> _Extent:
    """Return a node's extent, or raise `UsageError` if it is over the limits.

    `known` has the nodes that were measured already, by their `id`, so each is visited only once.
    """
    if isinstance(node, ScalarNode):
        return _Extent(size=len(node.value) + 1, height=0)
    if depth > MAX_DEPTH:  # This also catches a node that holds itself.
        raise _too_large(source)
    if id(node) not in known:
        children = node.value
        if isinstance(node, MappingNode):
            children = [key_or_value for pair in node.value for key_or_value in pair]
        extents = [_measure(child, depth + 1, known, source) for child in children]
        known[id(node)] = _Extent(
            size=1 + sum(each.size for each in extents),
            height=1 + max((each.height for each in extents), default=0),
        )
    extent = known[id(node)]
    if extent.size > MAX_EXPANDED or depth + extent.height > MAX_DEPTH:
        raise _too_large(source)
    return extent


def _check_depth(value: Any, source: str) -> None:
    """Raise `UsageError` if a value that was read as JSON is nested too deep."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return
        level = []
        for container in containers:
            level += container.values() if isinstance(container, dict) else container
    raise _too_large(source)


def _too_large(source: str) -> UsageError:
    return UsageError(
        f"{source} is nested over {MAX_DEPTH} deep, or is over 1 MiB with its aliases written "
        "out. Give the env a path to large data instead."
    )


def _find_lines(root: Node, source: str) -> Lines:
    """Return the line of each key, by its path.

    Refuse a setting that is given twice, even if once with dots and once within its section.
    """
    lines: Lines = {}

    def visit(node: Node, parent: tuple[str, ...]) -> None:
        if not isinstance(node, MappingNode):
            return
        for key, value in node.value:
            if isinstance(key, ScalarNode) and key.value != "<<":
                path = (*parent, key.value) if parent else tuple(key.value.split("."))
                line = key.start_mark.line + 1
                if path in lines and not isinstance(value, MappingNode):
                    raise UsageError(
                        f"{source} has the duplicate key '{'.'.join(path)}', at line "
                        f"{lines[path]} and line {line}. Keep one of the two."
                    )
                lines[path] = line
                visit(value, path)

    visit(root, ())
    return lines
