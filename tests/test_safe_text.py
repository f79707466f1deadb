import logging
import os
import re
import threading
import traceback

import gymnasium
import pytest
from hypothesis import given
from hypothesis import strategies as st

import asyncrl
from asyncrl import safe_text as module
from asyncrl.errors import how_to_install
from asyncrl.safe_text import note_secret, safe_text
from tests.runs import CHECKED, ROOT, call, flags
from tests.simulators import Counting

KEY = "sk-" + "Zq81vLm3Tt07xYbN5r2K"
VALUES = {
    "KEY": KEY,
    "PIN": "hunter" + "2",
    "URL": "https://ann:" + "pa55@sim.example/step?key=" + "URLSECRET99&v=2",
    "DATA": "/usr/ann/data",
    "SLASH": "/" + "q7Lw/0aZk93Hd1Pp",
    "LOCAL": "http://127.0.0.1:9000/sim",
}


@pytest.fixture(autouse=True)
def secrets(monkeypatch):
    monkeypatch.setattr(module, "_secret_names", set())
    for name, value in VALUES.items():
        monkeypatch.setenv(name, value)
        note_secret(name)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        (f"bad key {KEY}.", "bad key ${env:KEY}."),
        (f"'{KEY[:12]}...", "'<part of ${env:KEY}>..."),
        (f"'{KEY[:6]}'", "'<part of ${env:KEY}>'"),
        ("login hunter2, not hunter22", "login ${env:PIN}, not hunter22"),
        ("url: /step?key=URLSECRET99", "url: <part of ${env:URL}>"),
        (
            "password pa55 for https://other.org",
            "password <part of ${env:URL}> for https://other.org",
        ),
        ("/usr/ann/data/x and /usr/ann/sim.py", "${env:DATA}/x and /usr/ann/sim.py"),
        ("'/q7Lw/0aZk93...", "'<part of ${env:SLASH}>..."),
        (
            "join 127.0.0.1:7400, host='sim.example'",
            "join 127.0.0.1:7400, host='<part of ${env:URL}>'",
        ),
        ("a\x1b]0;title\x07\x1b[2J\x9b\u202e", r"a\x1b]0;title\x07\x1b[2J\x9b\u202e"),
        ("\x1b[33mwarned\x1b[0m\r\n\té 🚀\rover", "warned\n\té 🚀\nover"),
    ],
)
def test_what_is_shown(text, shown):
    assert safe_text(text) == shown == safe_text(shown)


@given(st.text(), st.integers(0, len(KEY)), st.integers(8, len(KEY)), st.text())
def test_no_long_piece_of_a_key_and_no_control_gets_out(before, start, length, after):
    shown = safe_text(before + KEY[start : start + length] + after)
    assert not any(KEY[i : i + 8] in shown for i in range(len(KEY) - 7))
    assert not re.search("[\x00-\x08\x0b-\x1f\x7f-\x9f]", shown)


class Leaky(Counting):
    def __init__(self, key):
        print("printed", key, "\x1b[2J")
        (thread := threading.Thread(target=print, args=[key])).start()
        thread.join()
        try:
            raise ConnectionError(key)
        except ConnectionError:
            logging.getLogger("sim").exception("logged %s", key)
            raise


@pytest.mark.anyio
@pytest.mark.parametrize(
    "own", [{"workers": 0}, {"workers": 0, "vectorize": "threads"}, {"workers": 1}]
)
async def test_no_way_out_of_a_run_shows_a_secret(tmp_path, capfd, caplog, own):
    own = own | {"env": Leaky, "env_config.key": "${env:KEY}", "faults.restart": False, "envs": 1}
    with pytest.raises(asyncrl.RunFailed) as failure:
        await asyncrl.train(**CHECKED | own, dir=tmp_path)
    raised, printed = (
        "".join(traceback.format_exception(failure.value)),
        "".join(capfd.readouterr()),
    )
    stored = "".join(path.read_text() for path in tmp_path.iterdir())
    for text in (raised, printed, caplog.text, stored):
        assert "${env:KEY}" in text and KEY[:8] not in text and "\x1b[2J" not in text
    assert "logged ${env:KEY}" in caplog.text
    print(KEY)
    assert KEY in capfd.readouterr().out  # The script's own lines are its own affair.


class Native(Counting):
    def __init__(self, key):
        os.write(2, f"from C: {key} \x1b[2J\n".encode())
        os.system(f"echo from a child: {key}")
        os.abort()


def test_the_command_guards_what_c_code_prints_in_its_own_process_up_to_a_crash(tmp_path):
    own = {"env": f"{__file__}:Native", "env_config.key": "${env:KEY}", "workers": 0}
    _, err = call("train", *flags(CHECKED | own), "--dir", tmp_path, status=-6, text=True)
    assert err == "from C: ${env:KEY} \\x1b[2J\nfrom a child: ${env:KEY}\n"


class LeakyWrapper(gymnasium.Wrapper):
    def __init__(self, env, key, when):
        super().__init__(env)
        self.key = key
        if when == "built":
            self.reset()

    def reset(self, **arguments):
        print(self.key)
        raise ConnectionError(self.key)


@pytest.mark.parametrize("when", ["built", "asked"])
def test_a_deployments_wrapper_shows_no_secret(capfd, when):
    policy = asyncrl.RandomPolicy(Counting.observation_space, Counting.action_space)
    wrappers = [{LeakyWrapper: {"key": "${env:KEY}", "when": when}}]
    with (
        pytest.raises((asyncrl.UsageError, asyncrl.RunFailed)) as failure,
        asyncrl.open_blocking_deployment(policy, wrappers=wrappers) as agent,
    ):
        agent.act([0, 0, 0, 0])
    for text in ("".join(traceback.format_exception(failure.value)), capfd.readouterr().out):
        assert "${env:KEY}" in text and KEY[:8] not in text


def test_nothing_says_to_install_a_name_that_is_not_ours():
    assert how_to_install("onnx").endswith("pip install 'onnxruntime>=1.20' 'onnxscript>=0.7'")
    for pattern in ("README.md", "docs/*.md", "examples/*.*", "asyncrl/**/*.py"):
        for path in ROOT.glob(pattern):
            assert not re.search(r"pip install\W+asyncrl", path.read_text()), path
