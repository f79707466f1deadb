"""Compiling the kernels, keeping them, and doing without them."""

import logging
import subprocess
import sys

import pytest

import asyncrl
from asyncrl.engine import library
from asyncrl.engine.library import Library, cache_folder
from asyncrl.engine.target import this_cpu
from tests.runs import ROOT


@pytest.fixture
def compilations(monkeypatch, tmp_path):
    """Begin with an empty cache, and stand in for the compiler with what it made before."""
    code, targets = library._machine_code(this_cpu()), []
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(library, "_compile", lambda target: targets.append(target) or code)
    return targets


def test_kernels_are_compiled_once_and_again_if_their_file_is_damaged(compilations):
    Library(this_cpu())
    Library(this_cpu())
    assert len(compilations) == 1
    [file] = cache_folder().iterdir()
    file.write_bytes(file.read_bytes()[:-100])
    Library(this_cpu())
    Library(this_cpu())
    assert len(compilations) == 2 and list(cache_folder().iterdir()) == [file]


def test_a_cache_that_cannot_be_written_costs_only_time(compilations, tmp_path, caplog):
    (tmp_path / "cache").touch()
    assert Library(this_cpu()).adam_step
    assert "Set XDG_CACHE_HOME" in caplog.text


def test_a_compiler_that_fails_names_the_way_round(tmp_path, monkeypatch):
    (tmp_path / "numba.py").write_text("raise ImportError('no Numba for this machine')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with pytest.raises(asyncrl.UsageError, match=r"(?s)learner\.engine=torch.*no Numba"):
        Library(this_cpu())


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("engine", "named"), [("kernels", this_cpu().cpu), ("torch", "plain torch")]
)
async def test_a_run_says_which_engine_it_uses(tmp_path, caplog, engine, named):
    caplog.set_level(logging.INFO, "asyncrl")
    settings = {"env": "CartPole-v1", "workers": 0, "learner.engine": engine}
    await asyncrl.train(**settings, dir=tmp_path, stop={"iterations": 1})
    assert sum(named in message for message in caplog.messages) == 1


@pytest.mark.slow
def test_training_imports_no_numba_and_acting_no_llvm(tmp_path):
    scripts = {
        "numba": "anyio.run(lambda: asyncrl.train(env='CartPole-v1', dir=d, stop={'updates': 1}))",
        "llvmlite": "asyncrl.load_policy(d).predict([0, 0, 0, 0])",
    }
    for module, script in scripts.items():
        lines = "import anyio, asyncrl, sys; d = sys.argv[1]", script, "print(*sys.modules)"
        command = [sys.executable, "-c", "\n".join(lines), tmp_path]
        assert module not in subprocess.check_output(command, cwd=ROOT, text=True).split()
