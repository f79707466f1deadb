"""Settings as text: YAML 1.2 (of which JSON is a subset) in files and on the command line."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode
from ruamel.yaml.representer import SafeRepresenter

from asyncrl.errors import UsageError
from asyncrl.run.layers import MAX_DEPTH, Layer

MAX_BYTES = 1 << 20
_MAX_VALUES = 1 << 20
_REMEDIES = {
    "'\\t'": " Use spaces.",
    "but got '{'": " Within braces or brackets, put ${env:NAME} in quotes.",
    "another document": " Remove the --- line, or give each part as a --config of its own.",
    "'`'": " Remove the ``` lines.",
    "mapping values": " Look for a missing space after a colon, or a comment with no #, above it.",
    "duplicate key": " Keep one of the two.",
    "unacceptable character": " Save it as UTF-8.",
}


class _Constructor(SafeConstructor):
    """Leaves what looks like a date as text, as YAML 1.2 does."""


class _Representer(SafeRepresenter):
    """Marks tuples, since an env may not take a list in the place of one."""


_Representer.add_representer(tuple, lambda to, value: to.represent_sequence("!tuple", value, True))
_Constructor.add_constructor("!tuple", lambda by, node: tuple(by.construct_sequence(node, True)))
_Constructor.add_constructor("tag:yaml.org,2002:timestamp", _Constructor.construct_yaml_str)


def read_config(file_or_json: str | Path, flag: str = "--config") -> Layer:
    """Read `--config`: the name of a file, or a JSON object."""
    if isinstance(file_or_json, str) and file_or_json.lstrip().startswith("{"):
        return Layer(flag, _parse(file_or_json, flag))
    source = str(file_or_json)
    try:
        with Path(file_or_json).expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"can't read the settings in {source}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise UsageError(f"{source} is over 1 MiB. Give the env a path to large data instead.")
    if not isinstance(values := _parse(data, source), dict | None):
        raise UsageError(f"{source} should map settings to values, as in 'env: CartPole-v1'.")
    return Layer(source, values or {}, _find_lines(data, source))


def read_assignments(flag: str, assignments: Sequence[str], prefix: str = "") -> list[Layer]:
    """Read the `KEY=VALUE` arguments of `flag`."""
    layers = []
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not (key and equals):
            raise UsageError(f"{flag} takes KEY=VALUE, not '{assignment}'.")
        value = _read_value(text, f"{flag} {key}")
        layers.append(Layer(flag, {prefix: {key: value}} if prefix else {key: value}))
    return layers


def write_config(values: Mapping[str, Any]) -> bytes:
    """Return the text of a file that `read_config` reads as `values`."""
    yaml, text = YAML(typ="safe", pure=True), io.BytesIO()
    yaml.Representer = _Representer
    yaml.default_flow_style = False
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump(dict(values), text)
    return text.getvalue()


def _read_value(text: str, source: str) -> Any:
    """Read lists, mappings, quoted text, numbers, booleans and null as YAML; the rest is text."""
    if text.startswith(("[", "{", "'", '"')):
        return _parse(text, source)
    if text.lower() in ("", "null", "none"):
        return None
    try:
        value = _parse(text, source)
    except UsageError:
        return text
    return value if isinstance(value, int | float) and len(text.split()) == 1 else text


def _parse(text: str | bytes, source: str) -> Any:
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    try:
        value = yaml.load(text)
    except (YAMLError, ValueError, TypeError, RecursionError) as error:
        problem = " ".join(str(getattr(error, "problem", None) or error).split())
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        remedy = next((text for sign, text in _REMEDIES.items() if sign in problem), "")
        problem = problem.partition(" with value ")[0].replace("character '\\t'", "a tab")
        problem = problem.removesuffix(" that cannot start any token").removeprefix("but ")
        raise UsageError(f"{source} is not valid YAML or JSON{where}: {problem}.{remedy}") from None
    _check_size(value, source)
    return value


def _find_lines(text: bytes, source: str) -> dict[tuple[str, ...], int]:
    """Also refuse a setting that is given both with dots and within its section."""
    lines: dict[tuple[str, ...], int] = {}

    def visit(node: Any, parent: tuple[str, ...]) -> None:
        for key, value in node.value if isinstance(node, MappingNode) else ():
            path = (*parent, str(key.value)) if parent else tuple(str(key.value).split("."))
            line = key.start_mark.line + 1
            if path in lines and not isinstance(value, MappingNode):
                raise UsageError(
                    f"{source} has the duplicate key '{'.'.join(path)}', at line {lines[path]} "
                    f"and line {line}. Keep one of the two."
                )
            lines[path] = line
            if key.value != "<<":
                visit(value, path)

    visit(YAML(typ="safe", pure=True).compose(text), ())
    return lines


def _check_size(value: Any, source: str) -> None:
    """Aliases can make a small file endless, so count what they expand to."""
    pending, count = [(value, 0)], 0
    while pending:
        value, depth = pending.pop()
        if isinstance(value, dict | list | tuple):
            count += len(value)
            pending += [
                (v, depth + 1) for v in (value.values() if isinstance(value, dict) else value)
            ]
        if depth > MAX_DEPTH or count > _MAX_VALUES:
            raise UsageError(
                f"{source} is nested over {MAX_DEPTH} deep or holds over {_MAX_VALUES:,} values. "
                "Give the env a path to large data instead."
            )
