"""An exported ONNX file acts as its policy does, or is not written."""

import numpy as np
import onnxruntime
import pytest

import asyncrl
from asyncrl.data.trees import path_name, tree_leaves
from tests.deploy.envs import Weather, train
from tests.runs import ROOT, call
from tests.shops import Clerk, Errand, Shop
from tests.tasks import Spot

pytestmark = pytest.mark.slow

RUNS = {
    "every head, masks and memory": {
        "model.memory": "lstm",
        "model.distributions": {"e": "squashed_gaussian"},
    },
    "dqn": {"algo": "dqn", "env_config": {"actions": "one"}},
    "sac on pixels": {"algo": "sac", "env": Spot, "env_config": {"continuous": True}},
}


@pytest.mark.parametrize("name", RUNS)
def test_onnxruntime_plays_an_episode_as_the_policy_does(tmp_path, name):
    folder = train(tmp_path / "run", **RUNS[name])
    asyncrl.export(folder, tmp_path / "new/policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "new/policy.onnx")
    output_names = [output.name for output in session.get_outputs()]
    policy = asyncrl.load_policy(folder)
    assert b"asyncrl/nets" not in (tmp_path / "new/policy.onnx").read_bytes()
    env = RUNS[name].get("env", Weather)(**RUNS[name].get("env_config", {}))
    observation, state = env.reset(seed=0)[0], None
    memory = {"state": np.zeros((1, 128), np.float32)} if "memory" in name else {}
    for _ in range(10):
        feed = {
            path_name(path): np.array([x]) for path, x in tree_leaves(observation, ("observation",))
        }
        got = dict(zip(output_names, session.run(None, feed | memory), strict=True))
        action, state = policy.predict(observation, state)
        for path, value in tree_leaves(action, ("action",)):
            exported, wanted = np.asarray(got[path_name(path)][0]), np.asarray(value)
            np.testing.assert_allclose(exported, wanted, atol=1e-4)
            assert exported.shape == wanted.shape and exported.dtype == wanted.dtype
        if memory:
            memory = {"state": got["next_state"]}
        observation = env.step(action)[0]


def test_one_of_several_policies_is_chosen_by_its_actor(tmp_path):
    folder = train(tmp_path / "run", env=Errand)
    with pytest.raises(asyncrl.UsageError, match="Give actor="):
        asyncrl.export(folder, tmp_path / "a.onnx")
    asyncrl.export(folder, tmp_path / "a.onnx", actor="drop/0")
    [[action]] = onnxruntime.InferenceSession(tmp_path / "a.onnx").run(
        None, {"observation": np.float32([[3]])}
    )
    assert action == pytest.approx(
        asyncrl.load_policy(folder).predict([3], actor=("drop", 0))[0], abs=1e-4
    )


def test_a_policy_that_the_graph_would_misrepresent_is_not_written(tmp_path):
    policy = asyncrl.load_policy(ROOT / "tests/fixtures/run-format-1")
    observe = policy.inner.observe
    policy.inner.observe = lambda rows: (-observe(rows)[0], ())
    with pytest.raises(asyncrl.RunFailed, match="acts otherwise"):
        asyncrl.export(policy, tmp_path / "a.onnx")
    train(tmp_path / "run", env=Shop, algo=Clerk, learn={})
    assert "only the built-in networks" in call("export", "run", status=2, cwd=tmp_path)[1]
    assert not list(tmp_path.glob("*.onnx"))
