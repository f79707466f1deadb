"""Open the zip that Stable-Baselines3's `model.save` writes, and refuse what has no equal here.

Its member `data` is JSON of the model's attributes. One that JSON can't hold is there as a pickle,
beside the text of its own attributes. The networks are in `policy.pth`.
"""

import base64
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from asyncrl.data.trees import Array
from asyncrl.errors import UsageError, one_line
from asyncrl.importing.archives import TorchFile, Zip, read_file
from asyncrl.importing.pickles import as_array, describe

_MAX_JSON_BYTES = 1 << 26
_PICKLE = ":serialized:"
_ALGORITHMS = {  # By the module of the policy's class.
    "stable_baselines3.common.policies": "ppo",
    "stable_baselines3.sac.policies": "sac",
    "stable_baselines3.td3.policies": "td3",
    "stable_baselines3.dqn.policies": "dqn",
}
_OTHER_ALGORITHMS = {  # Likewise, by how the module's name begins.
    "sb3_contrib.common.recurrent": "RecurrentPPO",
    "sb3_contrib.common.maskable": "MaskablePPO",
    "sb3_contrib.tqc": "TQC",
    "sb3_contrib.qrdqn": "QR-DQN",
    "sb3_contrib.crossq": "CrossQ",
    "sb3_contrib.ars": "ARS",
    "sbx.": "SBX",
}
_ACTIVATIONS = {
    f"<class 'torch.nn.modules.activation.{name}'>": name.lower()
    for name in ("Tanh", "ReLU", "ELU")
}
_FLATTENING_EXTRACTORS = [
    f"<class 'stable_baselines3.common.torch_layers.{name}'>"
    for name in ("FlattenExtractor", "CombinedExtractor")
]


class Unsupported(UsageError):
    """A model is whole, but no network here computes what it does. The remedy is cloning."""

    @classmethod
    def because(cls, path: Path, reason: str) -> "Unsupported":
        """Return the error for a `reason`, such as "it has a CNN"."""
        return cls(
            f"{path} can't be imported: {one_line(reason, 300)}. Clone it instead: record its "
            "episodes, and train on them with --algo bc. See docs/migrating.md."
        )


class SavedModel:
    """A PPO, SAC, TD3, DDPG or DQN model of Stable-Baselines3, as its file describes it.

    Make it and use it within `refusing_damage`, since any attribute may be missing or malformed.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._zip = Zip(read_file(path))
        self.attributes: Mapping[str, Any] = json.loads(self._zip.read("data", _MAX_JSON_BYTES))
        self.algorithm = self._find_algorithm()
        """Our name for it. DDPG is saved as a TD3, and so is `td3`."""
        self._refuse_unusual_policy()
        self.activation = self._find_activation()
        self.tensors = self.read_tensors("policy.pth")
        """The networks' parameters, by their names in the policy."""
        if any("features_extractor." in name for name in self.tensors):
            raise self.unsupported("it has a CNN")

    def unsupported(self, reason: str) -> Unsupported:
        """Return the error that refuses this model."""
        return Unsupported.because(self.path, reason)

    def value(self, name: str) -> Any:
        """Return an attribute, as `describe` gives it if it is pickled. A missing one is None."""
        value = self.attributes.get(name)
        if isinstance(value, dict) and _PICKLE in value:
            return describe(base64.b64decode(value[_PICKLE]))
        return value

    def number(self, name: str, default: float | None = None) -> float:
        """Return an attribute that is a number, of Python's or of NumPy's."""
        value = self.value(name)
        if value is None:
            if default is None:
                raise KeyError(name)
            return default
        number = float(as_array(value).item())
        if not math.isfinite(number):
            raise ValueError(f"its {name} is {number}")
        return number

    def open_member(self, name: str) -> TorchFile:
        """Open one of the zip's `.pth` files."""
        return TorchFile(self._zip.read(name))

    def has_member(self, name: str) -> bool:
        """Say whether the zip has that file, which `save(exclude=...)` may have left out."""
        return name in self._zip.names

    def read_tensors(self, member: str) -> dict[str, Array]:
        """Return the tensors in one of the zip's `.pth` files, by name."""
        file = self.open_member(member)
        tensors = {str(name): file.tensor(value) for name, value in file.contents.items()}
        for name, tensor in tensors.items():
            if not np.isfinite(tensor).all():
                raise UsageError(
                    f"{self.path} has weights that are not finite, in '{one_line(name, 80)}'. "
                    "Import a model that was saved before its training diverged."
                )
        return tensors

    def _find_algorithm(self) -> str:
        module = str(self.attributes["policy_class"].get("__module__"))
        for start, name in _OTHER_ALGORITHMS.items():
            if module.startswith(start):
                raise self._other_algorithm(name)
        if module not in _ALGORITHMS:
            raise self.unsupported(f"it has a custom policy class, from the module {module}")
        algorithm = _ALGORITHMS[module]
        if algorithm == "ppo" and "n_epochs" not in self.attributes:  # Others share its policy.
            raise self._other_algorithm("TRPO" if "cg_max_steps" in self.attributes else "A2C")
        return algorithm

    def _other_algorithm(self, name: str) -> Unsupported:
        return self.unsupported(f"it is a model of {name}, and not of PPO, SAC, TD3, DDPG or DQN")

    def _refuse_unusual_policy(self) -> None:
        options = self.attributes["policy_kwargs"]
        if self.attributes.get("use_sde") or options.get("use_sde"):
            raise self.unsupported("it uses gSDE, state-dependent exploration")
        extractor = options.get("features_extractor_class")
        if extractor is not None and extractor not in _FLATTENING_EXTRACTORS:
            raise self.unsupported(f"it has the custom features extractor {_class_name(extractor)}")

    def _find_activation(self) -> str:
        activation = self.attributes["policy_kwargs"].get("activation_fn")
        if activation is None:
            return "tanh" if self.algorithm == "ppo" else "relu"
        if activation not in _ACTIVATIONS:
            name = _class_name(activation)
            raise self.unsupported(f"its activation is {name}, and not Tanh, ReLU or ELU")
        return _ACTIVATIONS[activation]


def _class_name(text: str) -> str:
    """Return `Tanh` for `<class 'torch.nn.Tanh'>`, and any other text as it is."""
    return text.removesuffix("'>").rpartition(".")[2] if text.startswith("<class") else text
