"""Read layers of settings from files and from the command line, and write them to a file.

The text is JSON or YAML 1.2, which `parsing.py` reads.
"""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.representer import SafeRepresenter

from asyncrl.config.layers import Layer
from asyncrl.config.parsing import parse
from asyncrl.errors import UsageError

MAX_BYTES = 1 << 20
_JSON_WORDS = ("NaN", "Infinity", "-Infinity")  # Standing alone, these are text.


class _Representer(SafeRepresenter):
    """Writes tuples with the tag `!tuple`, since an env may not take a list in the place of one."""


_Representer.add_representer(tuple, lambda to, value: to.represent_sequence("!tuple", value, True))


def read_config(file_or_json: str | Path, flag: str = "--config") -> Layer:
    """Read the settings in a file, or in a JSON object that is given in place of a file's name."""
    if isinstance(file_or_json, str) and file_or_json.lstrip().startswith("{"):
        return _as_layer(file_or_json, flag)
    source = str(file_or_json)
    try:
        with Path(file_or_json).expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"can't read the settings in {source}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise UsageError(f"{source} is over 1 MiB. Give the env a path to large data instead.")
    return _as_layer(data, source)


def read_assignments(flag: str, assignments: Sequence[str], prefix: str = "") -> list[Layer]:
    """Return a layer for each `KEY=VALUE` argument of `flag`, within any section `prefix`."""
    layers = []
    for assignment in assignments:
        key, equals, text = (piece.strip() for piece in assignment.partition("="))
        if not (key and equals):
            raise UsageError(f"{flag} takes KEY=VALUE, not '{assignment}'.")
        value = _read_value(text, f"{flag} {key}")
        layers.append(Layer(flag, {prefix: {key: value}} if prefix else {key: value}))
    return layers


def write_config(values: Mapping[str, Any]) -> bytes:
    """Return the text of a file that `read_config` reads as `values`."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer = _Representer
    yaml.default_flow_style = False
    yaml.representer.sort_base_mapping_type_on_output = False
    text = io.BytesIO()
    yaml.dump(dict(values), text)
    return text.getvalue()


def _read_value(text: str, source: str) -> Any:
    """Read lists, mappings, quoted text, numbers, booleans and null as YAML; the rest is text."""
    if text.startswith(("[", "{", "'", '"')):
        return parse(text, source).value
    if text.lower() in ("", "null", "none"):
        return None
    try:
        value = parse(text, source).value
    except UsageError:
        return text
    is_number = isinstance(value, int | float) and text not in _JSON_WORDS
    return value if is_number and len(text.split()) == 1 else text


def _as_layer(text: str | bytes, source: str) -> Layer:
    document = parse(text, source)
    if not isinstance(document.value, dict | None):
        raise UsageError(f"{source} should map settings to values, as in 'env: CartPole-v1'.")
    layer = Layer(source, document.value or {}, document.lines)
    layer.nested()  # This refuses keys with too many dots.
    return layer
