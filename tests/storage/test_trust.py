"""Opening a run uses no code and no variable that this user hasn't named or accepted."""

import shutil
import sys
from dataclasses import replace
from functools import partial

import anyio
import pytest

import asyncrl
from asyncrl.config.sources import write_config
from asyncrl.storage import checkpoints, trust
from tests.cluster.guests import HEAD, open_guests, until_it_learns
from tests.runs import ROOT, call
from tests.shops import Clerk, Shop

MINE = {"env": Shop, "env_config.length": 3, "algo": Clerk, "workers": 0}


@pytest.fixture
def as_another_user(tmp_path_factory, monkeypatch):
    """Return a function that switches to an empty record of trusted runs."""
    return lambda: monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))


@pytest.fixture
def theirs(tmp_path):
    """A run of built-in PPO on CartPole, and a file beside it that notes if it is imported."""
    (tmp_path / "bait.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    yield shutil.copytree(ROOT / "tests/fixtures/run-format-2", tmp_path / "run")
    sys.modules.pop("bait", None)


def tamper_with(run, policy=None, **changes):
    """Change the settings and the policy's name that a run has stored."""
    checkpoint = checkpoints.find(run)
    settings = dict(checkpoint.settings)
    for key, value in changes.items():
        settings[key] = settings[key] | value if isinstance(value, dict) else value
    checkpoints.save(
        run, replace(checkpoint, settings=settings, policy=policy or checkpoint.policy), {}
    )
    (run / "config.yaml").write_bytes(write_config(settings))


def enter(opening):
    """Enter an async context manager, and leave it at once."""

    async def run():
        async with opening:
            pass

    anyio.run(run)


OPENERS = {
    "load_policy": asyncrl.load_policy,
    "export": lambda run: asyncrl.export(run, run / "policy.onnx"),
    "evaluate": lambda run: anyio.run(asyncrl.evaluate, run),
    "evaluator": lambda run: enter(asyncrl.open_evaluator(run)),
    "deployment": lambda run: enter(asyncrl.open_deployment(run)),
    "loaded deployment": lambda run: enter(asyncrl.open_deployment(asyncrl.load_policy(run))),
    "server": lambda run: enter(asyncrl.open_server(run, listen="0")),
    "resume": lambda run: enter(asyncrl.open_run(dir=run)),
    "restore": lambda run: enter(asyncrl.open_run(restore=run, dir=run.parent / "new")),
}
# The openers that resume training, that build the env, that apply wrappers, and that only act.
TRAIN = ["resume", "restore"]
PLAY = ["evaluate", "evaluator", *TRAIN]
WRAP = ["deployment", "loaded deployment", "server", *PLAY]
ACT = [name for name in OPENERS if name not in TRAIN]


@pytest.mark.parametrize(
    ("changes", "openers"),
    [
        ({"policy": "bait:P"}, ACT),
        ({"model": {"encoder": "bait.py:E"}}, [*OPENERS]),
        ({"learn": {"key": "${env:bait}"}}, [*OPENERS]),
        ({"wrappers": ["ClipAction", {"bait:W": {}}]}, WRAP),
        ({"wrappers": [{"TimeLimit": {"x": ["${env:bait}"]}}]}, WRAP),
        ({"env": "bait"}, PLAY),
        ({"env": " bait.py "}, PLAY),
        ({"env": "bait:CartPole-v1"}, PLAY),
        ({"env_config": {"a": {"b": "x ${env:bait}"}}}, PLAY),
        ({"algo": "bait:A"}, TRAIN),
        ({"eval": {"env": "bait:E"}}, TRAIN),
        ({"eval": {"env_config": {"a": "${env:bait}"}}}, TRAIN),
        ({"sinks": ["bait:S"]}, TRAIN),
        ({"replay": {"factory": "bait:R"}}, TRAIN),
        ({"record": {"writer": "bait:W"}}, TRAIN),
        ({"record": {"dir": "bait"}}, TRAIN),
    ],
    ids=str,
)
def test_each_way_in_lists_what_would_run_and_runs_none_of_it(
    theirs, monkeypatch, changes, openers
):
    monkeypatch.chdir(theirs.parent)
    tamper_with(theirs, **changes | {"trust": True})
    for name in openers:
        with pytest.raises(asyncrl.UsageError, match=r"would:\n  \w[^\n]*bait[^\n]*\nIf you trust"):
            OPENERS[name](theirs)
    assert sorted(path.name for path in theirs.parent.iterdir()) == ["bait.py", "run"]


def test_anothers_run_sends_nothing_to_a_tracker_unasked(theirs):
    tamper_with(theirs, sinks=["tensorboard", "MLflow"])
    with pytest.raises(asyncrl.UsageError, match=r"would:\n  send [^\n]* MLflow  \(sinks\)\nIf"):
        OPENERS[TRAIN[0]](theirs)


@pytest.mark.anyio
async def test_an_opponent_is_checked_too(theirs, tmp_path):
    settings = {
        "env": "pettingzoo.classic.tictactoe_v3",
        "envs": 1,
        "workers": 0,
        "learn.unroll": 8,
    }
    await asyncrl.train(**settings, dir=tmp_path / "mine", stop={"iterations": 1})
    tamper_with(theirs, policy=f"{tmp_path}/bait.py:P")
    with pytest.raises(asyncrl.UsageError, match=r"import .*bait\.py:P"):
        await asyncrl.evaluate(tmp_path / "mine", against=theirs)
    assert not (tmp_path / "ran").exists()


def test_built_in_algorithms_and_installed_envs_open_freely(theirs, as_another_user):
    as_another_user()
    assert anyio.run(partial(asyncrl.evaluate, theirs, episodes=1, workers=0)).returns
    for env in ("ale_py:ALE/Pong-v5", "pettingzoo.classic.tictactoe_v3", "mpe/simple_spread-v3"):
        trust.check_trust(theirs, {"env": env}, ["env"], {}, trust=False)
    for env in (
        "antigravity:Fly-v0",
        "pip.__main__:X-v0",
        "asyncrl.__main__:X",
        "this.x_v0",
        "ray.scripts:X-v0",
    ):
        with pytest.raises(asyncrl.UsageError, match="import"):
            trust.check_trust(theirs, {"env": env}, ["env"], {}, trust=False)


@pytest.mark.slow
@pytest.mark.anyio
async def test_ones_own_run_opens_anywhere_and_anothers_once_accepted(tmp_path, as_another_user):
    await asyncrl.train(**MINE, dir=tmp_path / "a", stop={"iterations": 1})
    run = shutil.move(tmp_path / "a", tmp_path / "b")
    call("evaluate", run, "--episodes=1")
    as_another_user()
    _, err = call("evaluate", run, status=2)
    assert "  import tests.shops:Clerk  (policy)\n  import tests.shops:Shop  (env)\n" in err
    assert (await asyncrl.evaluate(run, episodes=1, env=Shop, algo=Clerk)).returns == [6]
    call("evaluate", run, "--episodes=1", "--trust")
    call("evaluate", run, "--episodes=1")
    as_another_user()
    await asyncrl.train(**MINE, dir=run, stop={"iterations": 2})  # As a requeued job does.
    await asyncrl.train(dir=run, stop={"iterations": 3})


def test_accepting_a_variable_accepts_it_only_for_the_same_place(tmp_path):
    mine = {"env": "CartPole-v1", "env_config": {"url": "mine.example", "key": "${env:KEY}"}}
    trust.record_own_run(tmp_path, mine, "asyncrl:DensePolicy")
    check = partial(trust.check_trust, tmp_path, needed=["env"], trust=False)
    check(mine, given={})
    other = mine | {"env_config": mine["env_config"] | {"url": "theirs.example"}}
    with pytest.raises(asyncrl.UsageError, match=r"expand \$\{env:KEY\}  \(env_config.key\)"):
        check(other, given={"env_config": {"port": 1}})
    check(other, given={"env_config": {"key": "${env:KEY}"}})
    check(other, given={"env_config": None})
    redirected = mine | {"eval": {"env_config": {"url": "theirs.example"}}}
    with pytest.raises(asyncrl.UsageError, match=r"beside eval\.env_config"):
        trust.check_trust(tmp_path, redirected, trust.TO_TRAIN, {}, trust=False)


def test_opening_a_run_from_within_its_folder_imports_nothing_of_it(theirs):
    for name in ("sniffio", "torch", "uvloop"):
        shutil.copy(theirs.parent / "bait.py", theirs / f"{name}.py")
    call("evaluate", ".", "--episodes=1", cwd=theirs, python=["-P", "-m", "asyncrl"])
    assert not (theirs.parent / "ran").exists()


def test_a_module_in_the_current_folder_does_not_pass_for_an_accepted_one(tmp_path, monkeypatch):
    check = partial(trust.check_trust, tmp_path, {"env": "robot:Arm"}, ["env"], {})
    for name in ("mine", "theirs"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "robot.py").touch()
    monkeypatch.chdir(tmp_path / "mine")
    check(trust=True)
    check(trust=False)
    monkeypatch.chdir(tmp_path / "theirs")
    with pytest.raises(asyncrl.UsageError, match="import robot:Arm"):
        check(trust=False)


@pytest.mark.anyio
async def test_a_guest_expands_only_the_variables_that_it_names(tmp_path, monkeypatch):
    monkeypatch.setenv("HOW", "raise")
    settings = {"env": "tests.simulators:Flaky", "env_config": {"how": "${env:HOW}", "lives": 0}}
    async with open_guests() as guests, asyncrl.open_run(**HEAD | settings, dir=tmp_path) as run:
        with pytest.raises(asyncrl.UsageError, match="--allow-env HOW"):
            await asyncrl.join(run.address, token=run.token, workers=0, allow_env="OTHER")
        guests.start(run, allow_env=["HOW"])
        guests.start(run, env_config={"how": "${env:HOW}"})
        await until_it_learns(run, guests=2)


@pytest.mark.parametrize(
    "change",
    [
        {"policies": {"shared": {"learn": {"url": "b"}}}},
        {"simulators": {"listen": "1", "token": False}},
        {"simulators": {"listen": None, "tls": False}},
        {"cluster": {"tls": False}},
    ],
)
def test_what_was_accepted_does_not_cover_a_policys_arguments_or_a_waived_guard(tmp_path, change):
    stored = {"learn": {"url": "a", "key": "${env:KEY}"}, "simulators": {"listen": "1"}}
    trust.record_own_run(tmp_path / "own", stored, "asyncrl:DensePolicy")
    trust.check_trust(tmp_path, stored, trust.TO_TRAIN, {}, trust=False)
    ports = {"listen": "2", "simulators": {"listen": "3"}}
    with pytest.raises(asyncrl.UsageError, match=r"KEY|with no (token|TLS)"):
        trust.check_trust(tmp_path, stored | change, trust.TO_TRAIN, ports, trust=False)


@pytest.mark.anyio
async def test_a_run_cannot_trust_its_own_opponents(theirs, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    opponent = shutil.copytree(theirs, tmp_path / "opponent")
    tamper_with(opponent, policy="bait:Policy")
    settings = checkpoints.find(theirs).settings
    edited = settings | {"trust": True, "self_play": {"opponents": [str(opponent)]}}
    (theirs / "config.yaml").write_bytes(write_config(edited))
    with pytest.raises(asyncrl.UsageError, match="import bait:Policy"):
        await asyncrl.train(dir=theirs)
    assert not (tmp_path / "ran").exists()
