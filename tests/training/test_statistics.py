import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import asyncrl
from asyncrl.envs.cartpoles import CartPoles
from tests.runs import call, flags, in_turn, on_asyncio, on_trio, read_lines
from tests.shops import Clerk, Doubled, Shop, SlowShop

pytestmark = pytest.mark.anyio

DECLARED = {
    "sales": {"event": "sale", "epoch": "count", "total": True},
    "takings": {"event": "sale", "episode": "sum", "by": "shelf", "total": True},
    "sizes": {"event": "sale", "epoch": "histogram"},
    "doubts": {"event": "doubt", "episode": "sum", "total": True},
}
SHOP = {"env": "tests.shops:Shop", "env_config": {"length": 4}, "algo": "tests.shops:Clerk"}
SHOP |= {"envs": 4, "statistics": DECLARED, "every": {"log": 0.02}}


@pytest.mark.slow
@in_turn(
    "how", [{"workers": 2}, {"workers": 0, "vectorize": "threads"}, {"workers": 1, "env": SlowShop}]
)
async def test_statistics_merge_across_envs_and_reach_rows_and_sinks(tmp_path, how):
    sunk = []

    class Sink:
        def __init__(self, folder):
            self.write = sunk.append

    stop = {"totals/sales": 1000}
    last = (await asyncrl.train(**SHOP | how, dir=tmp_path, sinks=[Sink], stop=stop)).metrics
    rows = read_lines(tmp_path / "metrics.jsonl")
    assert rows == sunk and rows[-1]["totals/sales"] == last["totals/sales"] >= 1000
    assert sum(row["stats/sales"] for row in rows) == last["totals/sales"] == last["base_steps"]
    assert last["env_steps"] - 4 <= last["base_steps"] <= last["env_steps"] + 4
    assert (last["totals/takings/1"], last["totals/doubts"]) == (10, 1)
    histograms = [row["stats/sizes"] for row in rows if row["stats/sizes"]]
    assert sum(sum(h["counts"]) for h in histograms) == last["totals/sales"]


@on_trio
async def test_totals_go_on_after_a_resume_and_base_steps_are_counted_apart(tmp_path):
    settings = SHOP | {"wrappers": [Doubled], "workers": 0, "dir": tmp_path}
    first = (await asyncrl.train(**settings, stop={"iterations": 20})).metrics
    last = (await asyncrl.train(dir=tmp_path, stop={"iterations": 22})).metrics
    assert (
        last["totals/sales"]
        == 2 * last["env_steps"]
        > first["base_steps"]
        == 2 * first["env_steps"]
    )
    scores = await asyncrl.evaluate(tmp_path, episodes=3)
    assert [scores.statistics[k] for k in ("stats/sales", "base_steps", "stats/takings/1")] == [
        12,
        12,
        10,
    ]


@on_asyncio
async def test_evaluation_envs_have_their_own_and_an_epoch_can_stop_a_run(tmp_path):
    settings = SHOP | {"workers": 0, "eval_envs": 1, "eval.env_config.length": 5}
    result = await asyncrl.train(**settings, dir=tmp_path, stop={"eval/stats/takings/1": 15})
    assert (result.metrics["eval/stats/takings/1"], result.metrics["totals/takings/1"]) == (15, 10)


@pytest.mark.slow
def test_they_reach_the_terminal_and_tensorboard(tmp_path):
    out, _ = call(
        "train", *flags(SHOP | {"sinks": ["tensorboard"]}), "--dir", tmp_path, "--stop", "steps=300"
    )
    assert "takings/1 10" in out
    board, rows = (
        EventAccumulator(str(tmp_path / "tensorboard"), {"histograms": 0}).Reload(),
        read_lines(tmp_path / "metrics.jsonl"),
    )
    assert [(e.step, e.value) for e in board.Scalars("totals/sales")] == [
        (r["env_steps"], r["totals/sales"]) for r in rows
    ]
    sizes = [event.histogram_value for event in board.Histograms("stats/sizes")]
    assert sum(h.num for h in sizes) == rows[-1]["totals/sales"] and max(h.max for h in sizes) == 4


@on_trio
async def test_what_is_switched_off_is_not_there(tmp_path):
    class Telling(Shop):
        def own_names(self):
            return list(vars(self))

    async with asyncrl.open_run(env=Telling, algo=Clerk, envs=1, workers=0, dir=tmp_path) as run:
        [names] = await run.call("own_names")
    assert not [name for name in names if name == "step" or "journal" in name]
    assert "base_steps" not in run.result.metrics


@on_asyncio
async def test_parallel_agents_are_monitored_one_by_one(tmp_path):
    settings = {"env": CartPoles, "monitor": {"actions": True}, "workers": 0, "learn.unroll": 8}
    row = (await asyncrl.train(**settings, dir=tmp_path, stop={"iterations": 1})).metrics
    assert row["base_steps"] == row["env_steps"] > 0
    statistics = (await asyncrl.evaluate(tmp_path, steps=5)).statistics
    assert [sum(statistics[f"stats/action/agent_{n}"]["counts"]) for n in (0, 1)] == [5, 5]


@on_trio
@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        (
            {"env": "CartPole-v1", "env_config": None, "vectorize": "vector_entry_point"},
            "native vector",
        ),
        ({"stop": {"stats/sale": 1}}, "Did you mean 'stats/sales'"),
    ],
)
async def test_what_cannot_be_counted_is_refused(tmp_path, settings, complaint):
    with pytest.raises(asyncrl.UsageError, match=complaint):
        await asyncrl.train(**SHOP | settings, workers=0, dir=tmp_path)
