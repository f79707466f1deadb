import ast
import pkgutil
import re

import pytest

import asyncrl
from asyncrl.algorithms import BUILT_IN
from asyncrl.config import names, registry
from asyncrl.runtime.placement import modules_to_preload
from tests.runs import ROOT

# A module may import from its own package, and from those on later lines.
LAYERS = [
    ["__init__", "__main__"],
    ["cli"],
    ["blocking"],
    ["sweeps"],
    ["tools"],
    ["importing"],
    ["training"],
    ["simulators"],
    ["deploy"],
    ["cluster"],
    ["rollouts"],
    ["runtime"],
    ["storage"],
    ["config"],
    ["roles"],
    ["algorithms"],
    ["nets"],
    ["tracing"],
    ["engine"],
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
    calls = """check compare connect emit env_context evaluate export from_minari import_model join
        load_policy open_blocking_deployment open_deployment open_evaluator open_pool open_run
        open_sampler open_server plot read_episodes sweep to_columns to_minari train watch"""
    assert asyncrl.__all__ == [*types.split(), *calls.split()]
    assert [getattr(asyncrl, name).__name__ for name in asyncrl.__all__] == asyncrl.__all__


def imports_of(source):
    """Yield the modules that a file imports: by a statement, or by a name in a string."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.Call) and "import" in ast.unparse(node.func):
            yield from (x.value for x in node.args[:1] if isinstance(x, ast.Constant))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from re.findall(r"(?:^|from )(asyncrl(?:\.\w+){2,})", node.value)


def layer_of(module):
    inner = module.removeprefix("asyncrl").removeprefix(".").partition(".")[0]
    is_exported = not inner or inner in asyncrl.__all__
    return "__init__" if is_exported else inner


def test_imports_point_down_the_layers():
    depth = {name: number for number, names in enumerate(LAYERS) for name in names}
    upward = set()
    for path in (ROOT / "asyncrl").rglob("*.py"):
        file = path.relative_to(ROOT / "asyncrl")
        own = file.parts[0].removesuffix(".py")
        ours = [name for name in imports_of(path.read_text()) if name.split(".")[0] == "asyncrl"]
        for other in set(map(layer_of, ours)) - {own}:
            if depth[other] <= depth[own]:
                upward.add((str(file), other))
    assert not upward


def named_paths():
    """Yield each path into the package that the manual or an example names."""
    files = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/**/*.*")]
    for path in (path for path in files if path.suffix in (".md", ".py", ".yaml", ".sbatch")):
        text = path.read_text()
        yield from re.findall(r"(?<![\w./-])asyncrl(?:\.[A-Za-z_]\w*)+(?::[A-Z]\w*)?", text)
        for module, imported in re.findall(r"from (asyncrl[\w.]*) import ([\w, ]+)", text):
            yield from (f"{module}.{name.split()[0]}" for name in imported.split(","))


def test_every_path_that_the_manual_or_an_example_names_can_be_imported():
    paths = set(named_paths())
    assert paths >= {"asyncrl.train", "asyncrl.data.Decision", "asyncrl.envs.cartpoles:CartPoles"}
    for path in sorted(paths):
        pkgutil.resolve_name(path)


@pytest.mark.parametrize("env", ["CartPole-v1", "tests.shops:Shop"])
def test_every_preloaded_module_can_be_imported(env):
    """The fork server passes over one that can't, which would only slow every worker."""
    for module in modules_to_preload(registry.find_env(env, stored=False).value):
        pkgutil.resolve_name(module)


def test_the_registry_has_every_built_in_policy_where_it_says():
    for name in names.BUILT_IN_PATHS:
        assert names.name_of(names.load_object(name)) == name
    for algo in BUILT_IN:
        assert (
            registry.policy_of(registry.find_algorithm(algo, stored=False)).name
            in names.BUILT_IN_PATHS
        )
