"""The kind of CPU that the kernels are compiled for."""

import ctypes
import json
import os
import sys
from dataclasses import asdict, dataclass
from functools import cache
from typing import Literal, Self

from llvmlite import binding as llvm

_VARIABLE = "ASYNCRL_ENGINE_TARGET"
# Linux's `arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)`, on x86-64.
_ASK_FOR_AMX = 158, 0x1023, 18


@dataclass(frozen=True)
class Target:
    """A CPU and its features, by LLVM's names for them."""

    cpu: str
    features: str
    bfloat16: Literal["amx", "avx512", "none"]
    """The instructions for bfloat16 products."""

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    def as_environment(self) -> dict[str, str]:
        """Return the variables that tell the compiler's process of this target."""
        return {
            _VARIABLE: json.dumps(asdict(self)),
            "NUMBA_CPU_NAME": self.cpu,
            "NUMBA_CPU_FEATURES": self.features,
        }

    @classmethod
    def from_environment(cls) -> Self:
        """Undo `as_environment`."""
        return cls(**json.loads(os.environ[_VARIABLE]))


@cache
def this_cpu() -> Target:
    """Return this machine's target, having asked the system for the use of AMX if it has that."""
    cpu = llvm.get_host_cpu_name()
    features = llvm.get_host_cpu_features()
    bfloat16: Literal["amx", "avx512", "none"] = "none"
    if features.get("avx512bf16"):
        if features.get("amx-bf16") and sys.platform == "linux":
            if ctypes.CDLL(None).syscall(*map(ctypes.c_long, _ASK_FOR_AMX)) == 0:
                bfloat16 = "amx"
        elif features.get("sse4a"):  # Only AMD's are faster than its float32 products.
            bfloat16 = "avx512"
    return Target(cpu, features.flatten(), bfloat16)
