"""What people meet whose system or libraries are not those of the tests."""

import sys
from types import ModuleType, SimpleNamespace

import pytest

from asyncrl import UsageError
from asyncrl.cli import app
from asyncrl.config.registry import find_env


def test_a_pettingzoo_with_no_registry_spoils_no_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "pettingzoo", ModuleType("pettingzoo"))
    with pytest.raises(UsageError, match="Did you mean 'CartPole-v1'"):
        find_env("CartPol-v1", stored=False)
    with pytest.raises(UsageError, match=r"pip install 'pettingzoo>="):
        find_env("classic/tictactoe-v3", stored=False)


def test_on_windows_the_command_says_to_use_wsl(monkeypatch, capsys):
    monkeypatch.setattr(app, "os", SimpleNamespace(name="nt"))
    with pytest.raises(SystemExit, match="2"):
        app.main()
    assert "use WSL" in capsys.readouterr().err
