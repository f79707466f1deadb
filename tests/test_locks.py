import errno
import fcntl
import json
import os

import pytest

import asyncrl
from asyncrl import locks
from asyncrl.storage.folder import is_live
from tests.runs import CHECKED


@pytest.fixture
def no_flock(monkeypatch):
    def flock(*arguments):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 1.5)


@pytest.mark.anyio
async def test_without_flock_a_folder_still_has_one_run_at_a_time(tmp_path, no_flock):
    for _ in range(2):
        async with asyncrl.open_run(**CHECKED, workers=0, dir=tmp_path) as run:
            await run.save()
            assert is_live(tmp_path)
            with pytest.raises(asyncrl.UsageError, match="in use by another run"):
                await asyncrl.train(dir=tmp_path)
        assert not is_live(tmp_path)


@pytest.mark.parametrize("change", [{"began": 0}, {"host": "elsewhere"}])
def test_the_lease_of_a_killed_process_lapses(tmp_path, no_flock, change):
    with locks.hold_lock(tmp_path / "lock"):
        [lease] = tmp_path.glob(".*")
        holder = json.loads(lease.read_text())
    (tmp_path / f"{lease.name}0").write_text(json.dumps(holder | change))
    with locks.hold_lock(tmp_path / "lock"):
        assert len(list(tmp_path.glob(".*"))) == 1


def test_a_lease_that_another_host_keeps_renewing_holds(tmp_path, no_flock, monkeypatch):
    with locks.hold_lock(tmp_path / "lock"):
        monkeypatch.setattr(locks, "_host", lambda: "elsewhere")
        assert locks.is_locked(tmp_path / "lock")
        with pytest.raises(locks.Locked), locks.hold_lock(tmp_path / "lock"):
            pass


@pytest.mark.anyio
async def test_only_empty_files_are_locked_since_on_smb_that_bars_reading(tmp_path):
    locked = []
    async with asyncrl.open_run(**CHECKED, workers=1, dir=tmp_path) as run:
        await run.save()
        for path in filter(os.path.isfile, tmp_path.glob("*")):
            with path.open("rb") as file:
                locked += [] if locks.try_flock(file, fcntl.LOCK_SH) else [path]
    assert [path.stat().st_size for path in locked] == [0, 0]
