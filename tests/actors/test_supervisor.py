import asyncio
import random
import selectors
from itertools import pairwise

import anyio
import pytest
import trio.testing

from asyncrl.actors import Budget, Child, Escalation, Restart, Supervisor
from asyncrl.concurrency import open_tasks

STRATEGIES = ("one_for_one", "one_for_all", "rest_for_one")


class JumpingSelector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "every task waits for ever"
        self.now += timeout
        return super().select(0)


class JumpingLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self.selector = JumpingSelector()
        super().__init__(self.selector)

    def time(self):
        return self.selector.now


@pytest.fixture
def supervise(anyio_backend):
    """Run a supervisor for some seconds of a mock clock, or while a script runs."""

    def run(supervisor, seconds=100, script=None):
        async def main():
            async with open_tasks() as tasks:
                tasks.start_soon(supervisor.run)
                await (script() if script else anyio.sleep(seconds))
                tasks.cancel_scope.cancel()

        if anyio_backend == "trio":
            trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
        else:
            anyio.run(main, backend_options={"loop_factory": JumpingLoop})

    return run


class Diary(list):
    def child(self, name, *incarnations, works=False, **spec):
        """Each incarnation is (seconds, error or None). After the last, the child runs for good."""
        incarnations = list(incarnations)

        async def run(actor):
            self.append((name, "start", anyio.current_time()))
            try:
                if works:
                    actor.progressed()
                seconds, error = incarnations.pop(0) if incarnations else (1e9, None)
                await anyio.sleep(seconds)
                if error:
                    raise error
            finally:
                self.append((name, "stop", anyio.current_time()))

        return Child(name, run, **spec)

    def names(self, event, at):
        return "".join(name for name, what, when in self if (what, when) == (event, at))

    def starts(self, name):
        return [when for who, what, when in self if (who, what) == (name, "start")]


@pytest.mark.parametrize(
    ("strategy", "stopped", "started"),
    [("one_for_one", "b", "b"), ("one_for_all", "bdca", "abcd"), ("rest_for_one", "bdc", "bcd")],
)
def test_a_strategy_says_who_restarts_and_order_is_kept(supervise, strategy, stopped, started):
    diary = Diary()
    children = [diary.child(name, *[(5, OSError())] * (name == "b")) for name in "abcd"]
    supervise(Supervisor(children, strategy=strategy))
    assert diary.names("start", at=0) == "abcd"
    assert (diary.names("stop", at=5), diary.names("start", at=5)) == (stopped, started)
    assert diary.names("stop", at=100) == "dcba"


@pytest.mark.parametrize(
    ("restart", "error", "starts"),
    [
        ("permanent", None, 2),
        ("permanent", OSError(), 2),
        ("transient", None, 1),
        ("transient", OSError(), 2),
        ("temporary", None, 1),
        ("temporary", OSError(), 1),
    ],
)
def test_restart_kinds(supervise, restart, error, starts):
    diary = Diary()
    supervise(Supervisor([diary.child("a", (1, error), restart=restart)]))
    assert len(diary.starts("a")) == starts


def test_a_temporary_child_is_not_restarted_with_its_siblings(supervise):
    diary = Diary()
    children = [diary.child("a", (1, OSError())), diary.child("b", restart="temporary")]
    supervise(Supervisor(children, strategy="one_for_all"))
    assert (diary.starts("a"), diary.starts("b")) == ([0, 1], [0])


@pytest.mark.parametrize(("worked", "waits"), [(True, [0, 1, 2, 4, 5]), (False, [0, 1, 1, 1, 1])])
def test_failures_in_a_row_back_off_and_then_escalate(supervise, worked, waits):
    starts = []

    async def run(actor):
        starts.append(anyio.current_time())
        if worked and actor.incarnation == 0:
            actor.progressed()
        raise OSError(f"incarnation {actor.incarnation}")

    with pytest.raises(Escalation, match="a failed 6 times in a row") as caught:
        supervise(Supervisor([Child("a", run, budget=Budget(5, backoff=1, max_backoff=5))]))
    assert [b - a for a, b in pairwise(starts)] == waits
    assert str(caught.value.__cause__) == "incarnation 5"


def test_rare_faults_never_use_up_the_budget(supervise):
    diary = Diary()
    child = diary.child("a", *[(1, OSError())] * 50, works=True, budget=Budget(1))
    supervise(Supervisor([child]))
    assert diary.starts("a") == list(range(51))


def test_a_child_may_ask_for_a_delay_which_holds_up_no_other(supervise):
    diary = Diary()
    children = [
        diary.child("a", (1, Restart(delay=30)), budget=Budget(0)),
        diary.child("b", (2, OSError())),
    ]
    supervise(Supervisor(children))
    assert (diary.starts("a"), diary.starts("b")) == ([0, 31], [0, 2])


def test_a_fatal_error_is_raised_at_once_and_stops_the_rest(supervise):
    diary = Diary()
    children = [diary.child("a"), diary.child("b", (3, KeyError("k")))]
    with pytest.raises(KeyError):
        supervise(Supervisor(children, fatal=(LookupError,)))
    assert diary.names("stop", at=3) == "ba"


def test_escalation_restarts_the_whole_branch(supervise):
    diary = Diary()
    branch = Supervisor([diary.child("a"), diary.child("b", (4, OSError()), budget=Budget(0))])
    supervise(Supervisor([diary.child("c"), Child("branch", branch.run)]))
    assert [diary.starts(name) for name in "abc"] == [[0, 4], [0, 4], [0]]


def test_later_children_wait_for_one_that_signals_its_start(supervise):
    async def slow(actor):
        await anyio.sleep(7)
        actor.started()
        await anyio.sleep(1e9)

    diary = Diary()
    branch = Supervisor([Child("slow", slow, signals_start=True), diary.child("a")])
    supervise(Supervisor([Child("branch", branch.run, signals_start=True), diary.child("b")]))
    assert (diary.starts("a"), diary.starts("b")) == ([7], [7])


def test_children_come_and_go_at_run_time_and_the_tree_shows_it(supervise):
    diary = Diary()
    branch = Supervisor([diary.child("a", (1, OSError())), diary.child("b", (1, Restart(delay=9)))])
    root = Supervisor([Child("branch", branch.run), diary.child("c")])

    async def script():
        await anyio.sleep(2)
        root.add(diary.child("d"))
        await root.remove("c")
        await anyio.sleep(1)
        assert str(root.tree()).splitlines() == [
            "supervisor (running)",
            "├─ branch (running)",
            "│  ├─ a (running, restarts: 1)",
            "│  └─ b (waiting)",
            "└─ d (running)",
        ]
        with pytest.raises(ValueError, match="already"):
            root.add(diary.child("d"))

    supervise(root, script=script)
    assert (diary.names("start", at=2), diary.names("stop", at=2)) == ("d", "c")


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("seed", range(10))
def test_under_random_failures_no_child_runs_twice_or_is_forgotten(supervise, strategy, seed):
    rng, diary, names = random.Random(seed), Diary(), "abcde"

    def incarnations():
        ends = [None, OSError(), Restart(delay=rng.randrange(3))]
        return [(rng.randrange(3), rng.choice(ends)) for _ in range(rng.randrange(8))]

    children = [diary.child(name, *incarnations(), works=rng.random() < 0.5) for name in names]
    supervise(Supervisor(children, strategy=strategy), seconds=1000)
    for name in names:
        events = [what for who, what, _ in diary if who == name]
        assert events == ["start", "stop"] * (len(events) // 2)
    assert diary.names("stop", at=1000) == names[::-1]
    if strategy != "one_for_one":
        last_starts = [diary.starts(name)[-1] for name in names]
        assert last_starts == sorted(last_starts)


def test_a_start_that_fails_holds_up_later_children_and_no_earlier_one(supervise):
    async def slow(actor):
        await anyio.sleep(2)
        if actor.incarnation < 2:
            raise OSError
        actor.started()
        await anyio.sleep(1e9)

    diary, middle = Diary(), Child("slow", slow, signals_start=True, budget=Budget(backoff=1))
    supervise(Supervisor([diary.child("a", (1, OSError())), middle, diary.child("b")]))
    assert (diary.starts("a"), diary.starts("b")) == ([0, 1], [7])


def test_a_misspelt_kind_or_strategy_is_refused():
    with pytest.raises(ValueError, match="permanant"):
        Diary().child("a", restart="permanant")
    with pytest.raises(ValueError, match="one_for_some"):
        Supervisor(strategy="one_for_some")
