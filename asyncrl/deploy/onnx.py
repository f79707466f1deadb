"""Convert a policy to ONNX, and check that onnxruntime then acts as the policy does."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import onnxruntime
import onnxscript  # noqa: F401  torch would miss it only in the middle of the work.
import torch

from asyncrl.data import Rows
from asyncrl.data.spaces import Space, leaves
from asyncrl.data.trees import Array, Path, Tree, follow, path_name
from asyncrl.envs.validation import example
from asyncrl.errors import RunFailed, UsageError
from asyncrl.nets.graph import Known, PolicyGraph
from asyncrl.storage.load_policy import TrainedPolicy

_ROWS = 16  # In each batch of the check.
_STEPS = 3  # Of the check, so that a memory is carried from one to the next.
_TOLERANCE = 1e-3
_MOST_ROWS = 2**31 - 1  # Without a bound, torch 2.7 can't prove that a slice takes all the rows.


class _Signature:
    """The inputs and outputs of a policy's ONNX file: their names, and values in that order."""

    def __init__(
        self, observation_paths: list[Path], action_paths: list[Path], *, has_memory: bool
    ) -> None:
        self._observation_paths = observation_paths
        self._action_paths = action_paths
        self._has_memory = has_memory
        self.input_names = [path_name(("observation", *path)) for path in observation_paths]
        self.output_names = [path_name(("action", *path)) for path in action_paths]
        if has_memory:
            self.input_names.append("state")
            self.output_names.append("next_state")

    def inputs(self, observation: Tree, state: Tree) -> list[Array]:
        """Return an array for each of `input_names`."""
        return self._flatten(observation, self._observation_paths, state)

    def outputs(self, action: Tree, state: Tree) -> list[Array]:
        """Return an array for each of `output_names`."""
        return self._flatten(action, self._action_paths, state)

    def _flatten(self, tree: Tree, paths: list[Path], state: Tree) -> list[Array]:
        arrays = [follow(tree, path) for path in paths]
        return [*arrays, state] if self._has_memory else arrays


def to_onnx(policy: TrainedPolicy) -> bytes:
    """Return the contents of an ONNX file that acts as `policy` does when it is greedy."""
    inner = policy.inner
    if not isinstance(inner, Known):
        raise UsageError(
            f"only the built-in networks can be exported, and this is a {type(inner).__name__}. "
            "Use serve, or open_deployment."
        )
    graph = PolicyGraph(inner, policy.spaces).eval()
    state = inner.initial_state(_ROWS)
    signature = _Signature(
        observation_paths=list(graph.paths),
        action_paths=[path for path, _ in leaves(policy.action_space)],
        has_memory=isinstance(state, np.ndarray),
    )
    sample = signature.inputs(example(policy.observation_space, _ROWS), state)
    data = _export(graph, tuple(map(torch.tensor, sample)), signature)
    misses = _count_misses(data, inner, policy.observation_space, signature)
    if misses > 1:  # Rounding may settle a near tie the other way.
        raise RunFailed(
            f"onnxruntime acts otherwise than the policy for {misses} of {_ROWS * _STEPS} "
            "observations, so nothing was written. Use serve, or open_deployment."
        )
    return data


def _count_misses(data: bytes, policy: Known, space: Space, signature: _Signature) -> int:
    """Return for how many random observations the ONNX file in `data` differs from the policy."""
    session = onnxruntime.InferenceSession(data, providers=["CPUExecutionProvider"])
    state = policy.initial_state(_ROWS)
    misses = 0
    for step in range(_STEPS):
        observation = example(space, _ROWS, seed=step)
        feed = dict(zip(signature.input_names, signature.inputs(observation, state), strict=True))
        got = session.run(signature.output_names, feed)
        rows = Rows(
            streams=np.arange(_ROWS),
            observation=observation,
            reward=np.zeros(_ROWS),
            is_first=np.full(_ROWS, step == 0),
            is_last=np.zeros(_ROWS, bool),
            is_terminal=np.zeros(_ROWS, bool),
        )
        decision = policy.act(rows, state, explore=False)
        state = decision.state
        wanted = signature.outputs(decision.action, state)
        differences = [_rows_differ(*pair) for pair in zip(got, wanted, strict=True)]
        misses += int(np.any(differences, axis=0).sum())
    return misses


def _export(graph: PolicyGraph, sample: tuple[torch.Tensor, ...], signature: _Signature) -> bytes:
    """Trace `graph` on `sample`, and return it as ONNX that takes batches of any size."""
    batch = torch.export.Dim("batch", max=_MOST_ROWS)
    try:
        with _quietly():
            program = torch.onnx.export(
                graph,
                sample,
                input_names=signature.input_names,
                output_names=signature.output_names,
                dynamic_shapes=(tuple({0: batch} for _ in sample),),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).partition("\n")[0]
        raise UsageError(
            f"torch can't export this network: {cause} Simplify model.encoder."
        ) from error
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with the paths of this machine.
    return bytes(program.model_proto.SerializeToString())


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence the exporter, which remarks on its own workings and on packages we don't need."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def _rows_differ(got: Array, wanted: Array) -> Array:
    """Say for each row whether two outputs differ. Whole numbers must be equal, however large."""
    relative = _TOLERANCE if wanted.dtype.kind == "f" else 0.0
    close = np.isclose(got, wanted, rtol=relative, atol=_TOLERANCE, equal_nan=True)
    return np.asarray(~close.reshape(len(got), -1).all(axis=1))
