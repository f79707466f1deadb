import ast

import asyncrl
from tests.runs import ROOT

# A module may import from its own package, and from those on later lines.
LAYERS = [
    ["__init__", "__main__"],
    ["cli"],
    ["joining"],
    ["sampling", "deploy", "checking", "plotting"],
    ["run"],
    ["cluster"],
    ["roles"],
    ["algorithms"],
    ["nets"],
    ["envs", "replay"],
    ["data", "stats"],
    ["actors"],
    ["wire"],
    ["locks"],
    ["concurrency", "files", "secret_values"],
    ["errors"],
    ["safe_text"],
]


def test_the_exported_names():
    types = """CallFailed DiscretizeHeads Episode EpisodeDataset Pool RandomPolicy Recording
        RestartEnv Result Run RunFailed Sampler Scores SplitHead SumRewards TimeLimit UsageError"""
    calls = """emit env_context evaluate export from_minari join load_policy
        open_blocking_deployment open_deployment open_evaluator open_pool open_run open_sampler
        open_server read_episodes to_columns to_minari train watch"""
    assert asyncrl.__all__ == [*types.split(), *calls.split()]
    assert [getattr(asyncrl, name).__name__ for name in asyncrl.__all__] == asyncrl.__all__


def test_imports_point_down_the_layers():
    depth = {name: number for number, names in enumerate(LAYERS) for name in names}
    for path in (ROOT / "asyncrl").rglob("*.py"):
        package = path.relative_to(ROOT / "asyncrl").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("asyncrl."):
                other = node.module.split(".")[1]
                assert other == package or depth[other] > depth[package], (path, node.module)
