"""Decide whether a learner's updates are traced, and how."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import nn

from asyncrl.data import AgentSpec
from asyncrl.engine.runner import Engine
from asyncrl.nets.features import Features
from asyncrl.tracing.cpu import trace_on_cpu
from asyncrl.tracing.cuda import CudaTracing
from asyncrl.tracing.tracer import Tracer

_NETWORK_CODE = "asyncrl.nets", "asyncrl.data.trees"
_WITH_STATISTICS = "asyncrl.nets.inputs", "asyncrl.nets.moments"


def make_tracer(
    spec: AgentSpec, device: torch.device, engine: Engine | None, modules: Sequence[nn.Module]
) -> Tracer | None:
    """Return a tracer for updates that use `modules`, or None if there is to be none."""
    # Other learners, and the modes and seeds of a user's encoder, are seen to in Python.
    if not spec.trace or spec.learners > 1 or spec.model["encoder"] is not None:
        return None
    if device.type == "cuda":
        # cuDNN's memory has its shapes from the host. And while a graph is being captured, no
        # other thread may draw random numbers on the GPU, as an env might.
        can_capture = spec.model["memory"] == "none" and not spec.is_beside_envs
        return Tracer(CudaTracing(device), modules, _is_library) if can_capture else None
    has_images = Features(spec.observation_space, spec.model).encoded_space is not None
    if engine is None or has_images:  # Beside convolutions, the calls' own cost is small.
        return None
    return Tracer(partial(trace_on_cpu, engine), modules, _is_library)


def _is_library(module: str) -> bool:
    """Say whether a module of ours keeps nothing that changes outside tensors and torch modules."""
    return module.startswith(_NETWORK_CODE) and module not in _WITH_STATISTICS
