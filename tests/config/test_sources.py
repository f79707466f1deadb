"""Settings are read from files and flags as they were meant, and a bad file is explained."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asyncrl import UsageError
from asyncrl.config.layers import Layer, merge
from asyncrl.config.sources import read_assignments, read_config, write_config

MEANT = {"env": "Café-v1", "learn": {"lr": 1e-4}}
YAML = "env: Café-v1\nlearn:\n  lr: 1e-4\n"
MERGE_BOMB = "m0: &m0 {a: 1}\n" + "".join(
    f"m{i}: &m{i} {{<<: [{f'*m{i - 1},' * 9}], k{i}: 1}}\n" for i in range(1, 20)
)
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


@given(st.dictionaries(st.text(), st.text() | st.floats(allow_nan=False)), st.booleans())
def test_json_is_read_as_json(tmp_path_factory, config, escapes):
    path = tmp_path_factory.getbasetemp() / "settings.json"
    path.write_text(json.dumps({"env_config": config}, ensure_ascii=escapes), "utf-8")
    assert read_config(path).values == {"env_config": config}


def test_yaml_takes_jsons_escapes_and_merge_keys(tmp_path):
    (tmp_path / "settings").write_text('a: &a {b: "\\ud83d\\ude80"}\nc: {<<: *a, d: 1}')
    assert read_config(tmp_path / "settings").values["c"] == {"b": "\U0001f680", "d": 1}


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
def test_an_assignments_value_is_read_as_yaml_or_else_as_text(text, value):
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
        (MERGE_BOMB.encode(), "aliases written out"),
        (b"a: &a " + b"x" * 9999 + b"\nb: [" + b"*a," * 200 + b"]", "aliases written out"),
        (b"a." * 400 + b"a: 1", "nested over 32 deep"),
        (b'{"' + b"a." * 400_000 + b'a": 1}', "nested over 32 deep"),
        (b'{"a":' * 40 + b"1" + b"}" * 40, "nested over 32 deep"),
        (b"[" * 500_000, "nested over 32 deep"),
        (b'{"env": "a", "env": "b"}', "duplicate key"),
        (b"env: !!bool x", "not valid YAML"),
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
