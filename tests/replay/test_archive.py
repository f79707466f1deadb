import pytest

from asyncrl.replay import archive
from asyncrl.replay.archive import Archive, FolderChunkStore
from asyncrl.wire import decode, encode
from tests.replay.histories import Histories, places
from tests.replay.test_buffer import check_sequences

pytestmark = pytest.mark.anyio


async def save_as_it_fills(history, buffer, folder):
    saver = Archive(FolderChunkStore(folder), buffer)
    for _ in range(8):
        history.fill(buffer, rounds=5)
        samples = buffer.sample(4)
        buffer.prioritize(samples.keys, history.rng.random(4) * 9)
        state = decode(encode(await saver.save()))
    return state


@pytest.mark.parametrize("selector", ["uniform", "fifo", "prioritized"])
async def test_a_restored_buffer_goes_on_as_the_saved_one_would(tmp_path, selector):
    history = Histories(frames=2)
    saved, restored = (history.buffer(150, length=3, selector=selector) for _ in range(2))
    state = await save_as_it_fills(history, saved, tmp_path)
    archive.prune(tmp_path, [file["number"] for file in state["files"]])
    assert len(list(tmp_path.iterdir())) == len(state["files"]) < 8
    assert await Archive(FolderChunkStore(tmp_path), restored).load(state) == []
    for _ in range(5):
        assert encode(restored.sample(4)) == encode(saved.sample(4))
        history.fill(saved, restored, rounds=2)


async def test_each_row_is_written_once(tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "_MAX_ROWS", 16)
    history = Histories()
    state = await save_as_it_fills(history, history.buffer(1000, length=3), tmp_path)
    loader = Archive(FolderChunkStore(tmp_path), history.buffer(1000, length=3))
    await loader.load(state)
    assert (await loader.save())["files"] == state["files"]
    files = [decode(path.read_bytes())["rows"] for path in sorted(tmp_path.iterdir())]
    assert [place for rows in files for place in places(rows["action"])] == history.order


@pytest.mark.parametrize("capacity", [40, 1000])
async def test_the_capacity_and_the_samples_may_change(tmp_path, capacity):
    history = Histories()
    state = await save_as_it_fills(history, history.buffer(500, selector="prioritized"), tmp_path)
    buffer = history.buffer(capacity, length=5, selector="fifo")
    await Archive(FolderChunkStore(tmp_path), buffer).load(state)
    batch = buffer.sample(buffer.available)
    assert sorted(places(batch.action[0])) == sorted(history.starts(capacity, 5))


@pytest.mark.parametrize("lost", [0, 3, 7])
async def test_a_damaged_file_costs_only_its_rows(tmp_path, lost):
    history = Histories()
    state = await save_as_it_fills(history, history.buffer(1000, length=3), tmp_path)
    path = sorted(tmp_path.iterdir())[lost]
    gone = set(places(decode(path.read_bytes())["rows"]["action"]))
    path.write_bytes(path.read_bytes()[:-1])
    buffer = history.buffer(1000, length=3, selector="fifo")
    [problem] = await Archive(FolderChunkStore(tmp_path), buffer).load(state)
    assert path.name in problem and f"{len(gone)} rows" in problem
    check_sequences(buffer.report_batch(50, 1), history, 1)
    check_sequences(batch := buffer.sample(buffer.available), history, 3)
    whole = [(s, n) for s, n in history.starts(1000, 3) if not {(s, n), (s, n + 2)} & gone]
    assert sorted(places(batch.action[0])) == sorted(whole)
