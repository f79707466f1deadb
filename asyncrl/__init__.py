"""Reinforcement learning on an actor system: fast, and hard to kill."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from asyncrl import blocking as blocking
    from asyncrl.cluster.guest import join
    from asyncrl.cluster.pool import open_pool
    from asyncrl.data.dataset import EpisodeDataset
    from asyncrl.data.episode_files import read_episodes
    from asyncrl.data.episodes import Episode, Recording, to_columns
    from asyncrl.data.minari_datasets import from_minari, to_minari
    from asyncrl.deploy.deployment import open_blocking_deployment, open_deployment
    from asyncrl.deploy.export import export
    from asyncrl.deploy.server import open_server
    from asyncrl.envs.context import RestartEnv, env_context
    from asyncrl.envs.wrappers import DiscretizeHeads, SplitHead, SumRewards, TimeLimit
    from asyncrl.errors import CallFailed, RunFailed, UsageError
    from asyncrl.importing.convert import import_model
    from asyncrl.nets.uniform import RandomPolicy
    from asyncrl.rollouts.evaluate import open_evaluator
    from asyncrl.rollouts.evaluator import Scores
    from asyncrl.rollouts.opening import open_sampler
    from asyncrl.rollouts.pool import Pool
    from asyncrl.rollouts.sampler import Sampler
    from asyncrl.simulators.client import connect
    from asyncrl.stats.journal import emit
    from asyncrl.storage.load_policy import load_policy
    from asyncrl.sweeps.sweep import sweep
    from asyncrl.tools.check_report import check
    from asyncrl.tools.compare import compare
    from asyncrl.tools.evaluate import evaluate
    from asyncrl.tools.plot import plot
    from asyncrl.tools.watch import watch
    from asyncrl.training.train import Result, Run, open_run, train

__all__ = [
    "CallFailed",
    "DiscretizeHeads",
    "Episode",
    "EpisodeDataset",
    "Pool",
    "RandomPolicy",
    "Recording",
    "RestartEnv",
    "Result",
    "Run",
    "RunFailed",
    "Sampler",
    "Scores",
    "SplitHead",
    "SumRewards",
    "TimeLimit",
    "UsageError",
    "check",
    "compare",
    "connect",
    "emit",
    "env_context",
    "evaluate",
    "export",
    "from_minari",
    "import_model",
    "join",
    "load_policy",
    "open_blocking_deployment",
    "open_deployment",
    "open_evaluator",
    "open_pool",
    "open_run",
    "open_sampler",
    "open_server",
    "plot",
    "read_episodes",
    "sweep",
    "to_columns",
    "to_minari",
    "train",
    "watch",
]

# Each name is imported at its first use, so that `asyncrl --help` and workers start quickly.
_NAMES_BY_MODULE = {
    "cluster.guest": ("join",),
    "cluster.pool": ("open_pool",),
    "data.dataset": ("EpisodeDataset",),
    "data.episode_files": ("read_episodes",),
    "data.episodes": ("Episode", "Recording", "to_columns"),
    "data.minari_datasets": ("from_minari", "to_minari"),
    "deploy.deployment": ("open_blocking_deployment", "open_deployment"),
    "deploy.export": ("export",),
    "deploy.server": ("open_server",),
    "envs.context": ("RestartEnv", "env_context"),
    "envs.wrappers": ("DiscretizeHeads", "SplitHead", "SumRewards", "TimeLimit"),
    "errors": ("CallFailed", "RunFailed", "UsageError"),
    "importing.convert": ("import_model",),
    "nets.uniform": ("RandomPolicy",),
    "rollouts.evaluate": ("open_evaluator",),
    "rollouts.evaluator": ("Scores",),
    "rollouts.opening": ("open_sampler",),
    "rollouts.pool": ("Pool",),
    "rollouts.sampler": ("Sampler",),
    "simulators.client": ("connect",),
    "stats.journal": ("emit",),
    "storage.load_policy": ("load_policy",),
    "sweeps.sweep": ("sweep",),
    "tools.check_report": ("check",),
    "tools.compare": ("compare",),
    "tools.evaluate": ("evaluate",),
    "tools.plot": ("plot",),
    "tools.watch": ("watch",),
    "training.train": ("Result", "Run", "open_run", "train"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "blocking":
            return import_module("asyncrl.blocking")
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                value = getattr(import_module(f"asyncrl.{module}"), name)
                globals()[name] = value  # The next use then finds it directly.
                return value
        raise AttributeError(f"module 'asyncrl' has no attribute '{name}'")

    def __dir__() -> list[str]:
        return __all__
