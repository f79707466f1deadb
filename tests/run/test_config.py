import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asyncrl import UsageError
from asyncrl.run.config import read_assignments, read_config, write_config
from asyncrl.run.layers import Layer, merge

MEANT = {"env": "Café-v1", "learn": {"lr": 1e-4}}
YAML = "env: Café-v1\nlearn:\n  lr: 1e-4\n"
WORDS = st.sampled_from(["no", "1e3", "null", "2024-01-01", "a: b", "~", "0o7", "1_000", "é #"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | WORDS,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(WORDS, inner),
    max_leaves=6,
)


@pytest.mark.parametrize(
    "data",
    [
        YAML.encode(),
        YAML.replace("\n", "  \r\n").encode("utf-8-sig"),
        YAML.encode("utf-16"),
        "---\n# a note\nenv: Café-v1\nlearn.lr: 0.0001\nmodel:".encode(),
        json.dumps(MEANT).encode(),
        json.dumps(MEANT, indent="\t").encode("utf-8-sig"),
    ],
)
def test_a_file_as_people_save_it_reads_as_meant(tmp_path, data):
    (tmp_path / "settings").write_bytes(data)
    assert merge([read_config(tmp_path / "settings")]) == MEANT


@given(VALUES)
def test_what_is_written_is_read_back(tmp_path_factory, value):
    path = tmp_path_factory.getbasetemp() / "written.yaml"
    path.write_bytes(write_config({"env_config": value}))
    assert read_config(path).values == {"env_config": value}


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-4", 1e-4),
        ("100_000", 100_000),
        ("[64,64]", [64, 64]),
        ("True", True),
        ("null", None),
        ("no", "no"),
        ("'7'", "7"),
        ("a=b: c # d", "a=b: c # d"),
        ("@home", "@home"),
    ],
)
def test_an_assignments_value(text, value):
    assert merge(read_assignments("--set", [f"a.b={text}"])) == {"a": {"b": value}}


def test_the_later_layer_wins_key_by_key():
    layers = [Layer("", {"learn": {"lr": 1, "clip": 2}, "envs": 3}), Layer("", {"learn.lr": 4})]
    assert merge(layers) == {"learn": {"lr": 4, "clip": 2}, "envs": 3}


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (b"env: [", "not valid YAML or JSON at line 1"),
        (b"env: a\nenv: b", "duplicate key"),
        (b"env: caf\xe9", "not valid YAML"),
        (b"- env", "should map settings to values"),
        (b"a: &a [*a]", "nested over 32 deep"),
        (b"a: " + b"[" * 600, "not valid YAML|nested"),
        (b"env: !!python/object/apply:os.getpid []", "not valid YAML"),
        (b"#" * (2 << 20), "over 1 MiB"),
        (b"version: 3", "Upgrade asyncrl"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_explained(tmp_path, data, complaint):
    (tmp_path / "settings").write_bytes(data)
    with pytest.raises(UsageError, match=complaint):
        merge([read_config(tmp_path / "settings")])
