"""The base of the learners that use torch: their device, step size, and what a subclass adds."""

from abc import ABCMeta, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from asyncrl.algorithms.settings import value_at
from asyncrl.data import AgentSpec
from asyncrl.data.trees import Array, Tree
from asyncrl.engine.library import load_library
from asyncrl.errors import UsageError
from asyncrl.nets.data_parallel import DataParallelGroup
from asyncrl.nets.dense import choose_engine
from asyncrl.nets.inputs import CriticInputs, Inputs
from asyncrl.nets.optimizer import FlatAdam
from asyncrl.nets.policy import OWN_NETWORK
from asyncrl.nets.tensors import choose_device, set_up_gpu, to_arrays, to_tensor, to_tensors
from asyncrl.nets.traces import make_tracer

_FINAL_LR = 0.02  # As a fraction of the initial one.
_ADDED = "added."  # Begins the stored names of the weights that a subclass added.


class _FinishesAfterInit(ABCMeta):
    """A metaclass that calls `finish_building` once the outermost `__init__` has returned."""

    def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
        learner = super().__call__(*arguments, **keywords)
        learner.finish_building()
        return learner


class TorchLearner(metaclass=_FinishesAfterInit):
    """The base of every learner that trains torch modules.

    A subclass may add modules and parameters in `__init__`, or replace those that are there.
    """

    Settings: ClassVar[Any]
    weight_keys: ClassVar[tuple[str, ...]] = ("network", "observations", "privileged")

    def __init__(self, spec: AgentSpec) -> None:
        torch.set_num_threads(spec.threads)
        self.settings = self.Settings(**spec.learn)
        self.device = choose_device(spec.device)
        self.engine = choose_engine(spec)
        self.rng = np.random.default_rng(spec.seed)
        self.inputs = Inputs(spec)
        self.privileged = CriticInputs(spec)
        """Without `model.critic_only` or `model.critic_state`, its size is 0."""
        self.data_parallel = DataParallelGroup(spec)
        self.env_steps = 0
        self._budget = spec.budget
        self._spec = spec
        if self.device.type == "cuda":
            set_up_gpu(deterministic=spec.deterministic)

    @classmethod
    def for_acting(cls, spec: AgentSpec) -> Self:
        """Build a learner in `eval()` mode, with which a policy runs a subclass's own network."""
        learner = cls(replace(spec, threads=torch.get_num_threads(), engine="torch"))
        learner.built_in_modules().eval()
        learner.added.eval()
        return learner

    @abstractmethod
    def built_in_modules(self) -> nn.Module:
        """Return the networks that the algorithm itself has, as one module."""

    def finish_building(self) -> None:
        """Gather the modules and parameters that a subclass has made attributes, as `added`."""
        built_in = self.built_in_modules().to(self.device)
        known = {*built_in.modules(), *built_in.parameters()}
        added = nn.Module()
        for name, value in vars(self).items():
            for label, member in _labelled_members(name, value):
                if isinstance(member, nn.Module | nn.Parameter) and member not in known:
                    setattr(added, label, member)
        self.added = added.to(self.device)
        self.tracer = make_tracer(self._spec, self.device, self.engine, [built_in, self.added])

    def start_engine(self) -> str:
        """Load the kernels, if it has any, and return a description of what it computes with."""
        if self.engine:
            load_library(self.engine.target)
            return str(self.engine)
        if self.device.type == "cuda":
            return f"torch on {self.device}, {torch.cuda.get_device_name(self.device)}"
        return "plain torch"

    def make_optimizer(self, parameters: Iterable[nn.Parameter], eps: float) -> FlatAdam:
        """Return Adam for `parameters`, which averages gradients with any other learners."""
        return FlatAdam(parameters, eps, self.data_parallel, self.engine)

    def step_size(self) -> float:
        """Return the learning rate at `env_steps`.

        If `learn.lr` is one number and the run has a budget of steps, it decays over the last
        `learn.lr_decay` of that budget.
        """
        lr = self.settings.lr
        decay = getattr(self.settings, "lr_decay", 0)
        if not isinstance(lr, list) and decay and self._budget:
            decay_start = (1 - decay) * self._budget
            lr = [[decay_start, lr], [self._budget, _FINAL_LR * lr]]
        return value_at(lr, self.env_steps)

    def run_update(
        self, update: Callable[..., dict[str, Any]], *arguments: Any, lr: float
    ) -> dict[str, Any]:
        """Call `update(*arguments, lr)`, from a trace if it can, and return its metrics."""
        if self.tracer is None:
            return update(*arguments, lr) | {"lr": lr}
        return self.tracer.call(update, *arguments, self.scalar(lr)) | {"lr": lr}

    def scalar(self, number: float) -> Tensor:
        """Return a number as a tensor on the learner's device, with no transfer."""
        return torch.scalar_tensor(number, dtype=torch.float32, device=self.device)

    def tensor(self, array: Array) -> Tensor:
        """Return `array` as a tensor on the learner's device."""
        return to_tensor(array, self.device)

    def tensors(self, tree: Tree) -> Any:
        """Return each array in `tree` as a tensor on the learner's device, in one transfer."""
        return to_tensors(tree, self.device)

    def measure(
        self,
        observation: Tree,
        count: int,
        rows: Array | slice = slice(None),
        env_state: Array | None = None,
    ) -> None:
        """Add some of `count` observations to the statistics that normalise them."""
        self.inputs.measure(observation, count, rows)
        if self.privileged.size:
            self.privileged.measure(self.privileged.view(observation, env_state), count, rows)

    def privileged_features(
        self, observation: Tree, count: int, env_state: Array | None = None
    ) -> Array | None:
        """Return the array for `Observed.privileged`."""
        if not self.privileged.size:
            return None
        return self.privileged(self.privileged.view(observation, env_state), count)

    def save_statistics(self) -> dict[str, Any]:
        """Return the entries of `save` that hold the observations' statistics."""
        state = {"observations": self.inputs.moments.save()}
        if self.privileged.size:
            state["privileged"] = self.privileged.moments.save()
        return state

    def load_statistics(self, state: Mapping[str, Any]) -> None:
        """Undo `save_statistics`."""
        self.inputs.moments.load(state["observations"])
        if self.privileged.size:
            self.privileged.moments.load(state["privileged"])

    def save_modules(self) -> dict[str, Array]:
        """Return a copy of every module's state, by name."""
        return to_arrays(self._module_state())

    @torch.no_grad()
    def load_modules(self, saved: Mapping[str, Array]) -> None:
        """Undo `save_modules`. What a subclass has added since then stays as it was built."""
        tensors = self._module_state()
        needed = {name for name in tensors if not name.startswith(_ADDED)}
        for name in sorted(needed | saved.keys()):
            if name not in saved or name not in tensors or saved[name].shape != tensors[name].shape:
                raise UsageError(
                    f"the checkpoint's networks have other shapes, as at '{name}'. Leave the "
                    "algorithm's networks as they were, with any learn.dueling, learn.batch_norm "
                    "and learn.critics, or choose another --dir."
                )
        for name, array in saved.items():
            tensors[name].copy_(torch.tensor(array))

    def own_weights(self) -> dict[str, Array]:
        """Return the weights for a policy that acts with a copy of this learner."""
        return {OWN_NETWORK + name: array for name, array in self.save_modules().items()}

    def set_own_weights(self, weights: Mapping[str, Array]) -> None:
        """Load what `own_weights` returned, from among any other weights."""
        own = [name for name in weights if name.startswith(OWN_NETWORK)]
        self.load_modules({name.removeprefix(OWN_NETWORK): weights[name] for name in own})

    def _module_state(self) -> dict[str, Tensor]:
        return self.built_in_modules().state_dict() | self.added.state_dict(prefix=_ADDED)


def _labelled_members(name: str, value: Any) -> list[tuple[str, Any]]:
    """Return an attribute with its name; or for a list, tuple or dict, its numbered entries."""
    if not isinstance(value, list | tuple | dict):
        return [(name, value)]
    entries = value.values() if isinstance(value, dict) else value
    return [(f"{name}_{index}", entry) for index, entry in enumerate(entries)]
