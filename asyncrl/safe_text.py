"""Make text fit to leave the process: no secret in it, and nothing that steers a terminal.

Every way out goes through `safe_text`: errors, faults, log records and guarded output.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from urllib.parse import parse_qsl, quote, quote_plus, unquote, urlsplit

_SHORTEST_WORD = 4  # A shorter value, such as "1", would be found everywhere.
_SHORTEST_START = 5
_FRAGMENT = 8  # This many characters in a row give a secret away, wherever they stand.
_HIDDEN = re.compile(r"(<part of \$\{env:\w+\}>|\$\{env:\w+\})")
_URL = re.compile(r"[\w+.-]+://(?P<login>[^/?#]*@)?[^/?#]*(?P<rest>.*)", re.DOTALL)
_ADDRESS = re.compile(r"(localhost|\d+(\.\d+){3})(:\d+)?")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_RETURN = re.compile(r"\r\n?")
# All but tab and newline; the marks that reorder text; and lone surrogates, which don't encode.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

_secret_names: set[str] = set()


def note_secret(name: str) -> None:
    """Have the value of this environment variable hidden from now on."""
    _secret_names.add(name)


def secret_names() -> list[str]:
    """List the environment variables whose values are hidden."""
    return sorted(_secret_names)


def safe_text(text: str) -> str:
    """Return `text` with secrets replaced by their names, and control characters spelled out."""
    text = _COLOUR.sub("", text)
    for name in secret_names():
        if len(value := os.environ.get(name, "")) >= _SHORTEST_WORD:
            secret = _describe_secret(name, value)
            pieces = _HIDDEN.split(text)
            pieces[::2] = map(secret.hide, pieces[::2])
            text = "".join(pieces)
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], _RETURN.sub("\n", text))


@dataclass(frozen=True)
class _Secret:
    """The ways in which a variable's value can show in text."""

    name: str
    spellings: frozenset[str]
    whole_or_word: re.Pattern[str]
    fragments: frozenset[str]

    def hide(self, text: str) -> str:
        parts, done = [], 0
        for start, stop in self._spans(text):
            reference = f"${{env:{self.name}}}"
            is_whole = text[start:stop] in self.spellings
            parts += [text[done:start], reference if is_whole else f"<part of {reference}>"]
            done = stop
        return "".join(parts) + text[done:]

    def _spans(self, text: str) -> list[tuple[int, int]]:
        """Return the stretches to hide, in order, with those that overlap joined."""
        found = [match.span() for match in self.whole_or_word.finditer(text)]
        for start in range(len(text) if self.fragments else 0):
            if text[start : start + _FRAGMENT] in self.fragments:
                found.append((start, start + _FRAGMENT))
        joined: list[tuple[int, int]] = []
        for start, stop in sorted(found):
            if joined and start < joined[-1][1]:
                joined[-1] = joined[-1][0], max(stop, joined[-1][1])
            else:
                joined.append((start, stop))
        return joined


@lru_cache(maxsize=256)
def _describe_secret(name: str, value: str) -> _Secret:
    spellings = _spellings(value)
    is_short = len(value) < _FRAGMENT
    words = set(spellings if is_short else ())
    fragments: set[str] = set()
    if not (is_short or _is_place(value)):
        url = _URL.fullmatch(value)
        words.update(_url_words(value) if url else _starts(value))
        pieces = [url["login"] or "", url["rest"]] if url else [value]
        for text in {text for piece in pieces for text in _spellings(piece)}:
            fragments.update(text[i : i + _FRAGMENT] for i in range(len(text) - _FRAGMENT + 1))
    patterns = [] if is_short else list(map(re.escape, sorted(spellings, key=len, reverse=True)))
    for word in sorted(words, key=len, reverse=True):
        patterns.append(rf"(?<![^\W_]){re.escape(word)}(?![^\W_])")
    return _Secret(name, spellings, re.compile("|".join(patterns)), frozenset(fragments))


def _is_place(value: str) -> bool:
    """Say whether it is a path or a numeric address, parts of which are in our own lines too."""
    if value.startswith("/"):
        return len(parts := value.split("/")) > 2 and os.path.isdir(f"/{parts[1] or '?'}")  # noqa: PTH112
    return _ADDRESS.fullmatch(value) is not None


def _spellings(value: str) -> frozenset[str]:
    """Return a value as it is, and as Python, JSON and URLs write it."""
    raw = os.fsencode(value)
    in_urls = quote(raw), quote(raw, safe=""), quote_plus(raw), unquote(value)
    return frozenset([value, repr(value)[1:-1], json.dumps(value)[1:-1], *in_urls])


def _starts(value: str) -> list[str]:
    """Return what is left of a key that is cut too short to hold a fragment."""
    return [value[:length] for length in range(_SHORTEST_START, _FRAGMENT)]


def _url_words(url: str) -> Iterator[str]:
    """Yield a URL's host name, password and query values, which may be short and stand alone."""
    with suppress(ValueError):
        parts = urlsplit(url)
        values = dict(parse_qsl(parts.query)).values()
        for word in (parts.hostname or "", unquote(parts.password or ""), *values):
            if len(word) >= _SHORTEST_WORD and not _is_place(word):
                yield word
