"""Write a policy as ONNX, once onnxruntime has been seen to act as the policy does."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnxruntime
import onnxscript  # noqa: F401  torch would miss it only in the middle of the work.
import torch

from asyncrl.data import Rows
from asyncrl.data.spaces import leaves
from asyncrl.data.trees import Array, Path, follow, path_name
from asyncrl.envs.validation import example
from asyncrl.errors import RunFailed, UsageError
from asyncrl.nets.graph import Known, PolicyGraph
from asyncrl.storage.load_policy import TrainedPolicy

_ROWS, _STEPS = 16, 3
_TOLERANCE = 1e-3


def to_onnx(policy: TrainedPolicy) -> bytes:
    if not isinstance(inner := policy.inner, Known):
        raise UsageError(
            f"only the built-in networks can be exported, and this is a {type(inner).__name__}. "
            "Use serve, or open_deployment."
        )
    graph, state = PolicyGraph(inner, policy.spaces).eval(), inner.initial_state(_ROWS)
    has_memory = isinstance(state, np.ndarray)
    inputs = [_name("observation", path) for path in graph.paths] + ["state"] * has_memory
    heads = [path for path, _ in leaves(policy.action_space)]
    outputs = [_name("action", path) for path in heads] + ["next_state"] * has_memory

    def feed(observation: Any, state: Any) -> list[Array]:
        return [follow(observation, path) for path in graph.paths] + [state] * has_memory

    first = tuple(map(torch.tensor, feed(example(policy.observation_space, _ROWS), state)))
    data = _export(graph, first, inputs, outputs)
    session = onnxruntime.InferenceSession(data, providers=["CPUExecutionProvider"])
    no, misses = np.zeros(_ROWS, bool), 0
    for step in range(_STEPS):
        observation = example(policy.observation_space, _ROWS, seed=step)
        got = session.run(outputs, dict(zip(inputs, feed(observation, state), strict=True)))
        rows = Rows(np.arange(_ROWS), observation, np.zeros(_ROWS), no | (not step), no, no)
        state = (decision := inner.act(rows, state, explore=False)).state
        wanted = [follow(decision.action, path) for path in heads] + [state] * has_memory
        misses += np.any([_differ(*pair) for pair in zip(got, wanted, strict=True)], 0).sum()
    if misses > 1:  # Rounding may settle a near tie the other way.
        raise RunFailed(
            f"onnxruntime acts otherwise than the policy for {misses} of {_ROWS * _STEPS} "
            "observations, so nothing was written. Use serve, or open_deployment."
        )
    return data


def _export(graph: PolicyGraph, first: Any, inputs: list[str], outputs: list[str]) -> bytes:
    batch = torch.export.Dim("batch")
    try:
        with _quietly():
            program = torch.onnx.export(
                graph,
                first,
                input_names=inputs,
                output_names=outputs,
                dynamic_shapes=(tuple({0: batch} for _ in first),),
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
    """The exporter remarks on its own workings, and on packages that we don't need."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def _name(root: str, path: Path) -> str:
    return path_name((root, *path))


def _differ(got: Array, wanted: Array) -> Array:
    close = np.isclose(
        got, wanted, _TOLERANCE * (wanted.dtype.kind == "f"), _TOLERANCE, equal_nan=True
    )
    return np.asarray(~close.reshape(len(got), -1).all(1))
