"""A head uses the token and the certificate in its folder only if they are this user's own."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import asyncrl
from asyncrl.cluster import endpoint
from asyncrl.config.cluster_schema import ClusterSettings
from asyncrl.files import state_folder
from tests.shops import Clerk, Shop

GIVEN = "a token from a secret store"


@pytest.fixture
def new_home(tmp_path_factory, monkeypatch):
    """Return a function after which the test is another user, or on a host with a fresh home."""
    monkeypatch.delenv("ASYNCRL_TOKEN", raising=False)
    return lambda: monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))


def listen(folder):
    """Start a head's endpoint and stop it. Return its token and its certificate's fingerprint."""
    with endpoint.open_endpoint("127.0.0.1:0", ClusterSettings(), folder) as opened:
        assert (folder / "token").read_text() == f"{opened.credentials.token}\n"
        return opened.credentials.token, opened.credentials.fingerprint


def test_ones_own_secrets_last_and_a_strangers_are_set_aside(tmp_path, new_home, caplog):
    theirs = listen(tmp_path)
    files = {name: (tmp_path / name).read_bytes() for name in ("token", "certificate.pem")}
    assert listen(tmp_path) == theirs and not caplog.text
    new_home()
    ours = listen(tmp_path)
    assert not set(ours) & set(theirs)
    assert {name: (tmp_path / f"{name}-1").read_bytes() for name in files} == files
    assert str(tmp_path / "token") in caplog.text and ours[0] not in caplog.text
    assert (tmp_path / "token").stat().st_mode & 0o777 == 0o600
    assert listen(tmp_path) == ours


@pytest.mark.parametrize("bring", [shutil.copy, lambda source, link: link.symlink_to(source)])
def test_the_secrets_of_one_run_are_not_used_for_another(tmp_path, new_home, bring):
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
    first = listen(tmp_path / "first")
    for name in ("token", "certificate.pem"):
        bring(tmp_path / "first" / name, tmp_path / "second" / name)
    assert not set(listen(tmp_path / "second")) & set(first)
    assert listen(tmp_path / "first") == first


def test_a_given_token_lasts_through_a_fresh_home_but_vouches_for_no_key(
    tmp_path, new_home, monkeypatch
):
    monkeypatch.setenv("ASYNCRL_TOKEN", GIVEN)
    _, old_fingerprint = listen(tmp_path)
    new_home()
    token, fingerprint = listen(tmp_path)
    assert token == GIVEN and fingerprint != old_fingerprint
    monkeypatch.delenv("ASYNCRL_TOKEN")
    assert listen(tmp_path) == (GIVEN, fingerprint)


def test_with_no_state_folder_secrets_last_as_long_as_the_process(tmp_path, monkeypatch, caplog):
    (tmp_path / "a file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "a file"))
    first = listen(tmp_path)
    assert "the next start will replace it" in caplog.text
    assert listen(tmp_path) == first
    monkeypatch.setattr(endpoint, "_recorded_here", set())
    assert not set(listen(tmp_path)) & set(first)


@pytest.mark.anyio
async def test_trusting_a_strangers_run_does_not_take_up_its_token(tmp_path, new_home):
    settings = {"env": Shop, "algo": Clerk, "workers": 0, "listen": "127.0.0.1:0"}
    await asyncrl.train(**settings, dir=tmp_path, stop={"iterations": 1})
    theirs = (tmp_path / "token").read_text().strip()
    new_home()
    async with asyncrl.open_run(dir=tmp_path, trust=True, stop={"iterations": 2}) as run:
        assert run.token != theirs
        assert (tmp_path / "token").read_text() == f"{run.token}\n"


@pytest.mark.anyio
async def test_a_pool_leaves_no_record_of_its_secrets(new_home):
    new_home()
    async with asyncrl.open_pool(env="CartPole-v1", workers=0, local=True, listen="0"):
        assert len(list((state_folder() / "credentials").iterdir())) == 2
    assert not list((state_folder() / "credentials").iterdir())


def test_servers_that_start_together_get_the_same_token(tmp_path_factory, new_home):
    new_home()
    barrier = threading.Barrier(4)

    def start(folder):
        barrier.wait()
        return endpoint.keep_credentials(folder, ClusterSettings(), tls=False).token

    with ThreadPoolExecutor(4) as threads:
        for _ in range(10):
            folder = tmp_path_factory.mktemp("run")
            tokens = set(threads.map(start, [folder] * 4))
            assert tokens == {(folder / "token").read_text().strip()}
