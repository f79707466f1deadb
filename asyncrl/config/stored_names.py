"""The registry: the names under which built-in classes are stored, whatever file they are in.

Algorithms have theirs in `algorithms.BUILT_IN`. When a class moves, only its path here changes.
"""

PATHS = {
    "asyncrl:DensePolicy": "asyncrl.nets.policy:DensePolicy",
    "asyncrl:GreedyPolicy": "asyncrl.nets.value_policies:GreedyPolicy",
    "asyncrl:NoisyPolicy": "asyncrl.nets.value_policies:NoisyPolicy",
    "asyncrl:SquashedPolicy": "asyncrl.nets.value_policies:SquashedPolicy",
    "asyncrl:GradientPolicy": "asyncrl.algorithms.a3c:GradientPolicy",
    "asyncrl:TrialPolicy": "asyncrl.algorithms.evolution:TrialPolicy",
    "asyncrl:RandomPolicy": "asyncrl.nets.uniform:RandomPolicy",
    "asyncrl:DiscretizeHeads": "asyncrl.envs.wrappers:DiscretizeHeads",
    "asyncrl:SplitHead": "asyncrl.envs.wrappers:SplitHead",
    "asyncrl:SumRewards": "asyncrl.envs.wrappers:SumRewards",
    "asyncrl:TimeLimit": "asyncrl.envs.wrappers:TimeLimit",
    "asyncrl:Buffer": "asyncrl.replay.buffer:Buffer",
    "asyncrl:TensorBoard": "asyncrl.stats.tensorboard:TensorBoard",
}
"""By stored name, the path to import."""
_NAMES = {path: name for name, path in PATHS.items()}


def stored_name(path: str) -> str:
    """Return the registry's name for the class at `path`, or `path` if it is not a built-in."""
    return _NAMES.get(path, path)
