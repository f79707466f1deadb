"""Load the kernels' machine code, which is compiled once for each kind of CPU and then cached.

Only the process that compiles imports Numba, so a run pays neither its time nor its memory.
"""

import ctypes
import hashlib
import logging
import os
import struct
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import NamedTemporaryFile

import llvmlite
from llvmlite import binding as llvm

from asyncrl.engine.target import Target
from asyncrl.errors import UsageError

_log = logging.getLogger("asyncrl")
_loading = threading.Lock()
_CHECKSUM_SIZE = hashlib.sha256().digest_size


class Kernel:
    """An entry of the machine code. A call takes packed arguments, and releases the GIL."""

    def __init__(self, library: "Library", address: int) -> None:
        self.library = library
        self.address = address
        self.call: Callable[[bytes | ctypes.c_char_p], None]
        self.call = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(address)


class Library:
    """The kernels, ready to call. `layout.py` says what each one takes."""

    def __init__(self, target: Target) -> None:
        self.target = target
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        machine = llvm.Target.from_default_triple().create_target_machine()
        self._linker = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        self._linker.add_object_file(llvm.ObjectFileRef.from_data(_machine_code(target)))
        self._linker.finalize_object()
        self.dense_forward = self._find("dense_forward")
        self.dense_backward = self._find("dense_backward")
        self.recurrent_forward = self._find("recurrent_forward")
        self.recurrent_backward = self._find("recurrent_backward")
        self.normalize_forward = self._find("normalize_forward")
        self.normalize_backward = self._find("normalize_backward")
        self.adam_step = self._find("adam_step")
        self.loop = self._find("loop")
        self.product = self._find("product")
        self.run_program = self._find("run_program")
        self.be_helper = self._find("be_helper")
        self.share_call = self._find("share_call")

    def _find(self, name: str) -> Kernel:
        return Kernel(self, self._linker.get_function_address(name))


def pack_arguments(numbers: Sequence[int]) -> bytes:
    """Return the fields of `layout.py`'s tuples as a kernel takes them."""
    return struct.pack(f"{len(numbers)}q", *numbers)


def address_of(arguments: bytes) -> int:
    """Return where packed arguments lie, for as long as they are kept."""
    return ctypes.cast(ctypes.c_char_p(arguments), ctypes.c_void_p).value or 0


def load_library(target: Target) -> Library:
    """Return this process's one copy of the kernels for `target`."""
    with _loading:
        return _load_once(target)


_load_once = cache(Library)


def cache_folder() -> Path:
    """Return where compiled kernels are kept."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "asyncrl"


def _machine_code(target: Target) -> bytes:
    """Return the object file from the cache; or if it is missing or damaged, compile it."""
    key = hashlib.sha256(f"{target} {llvmlite.__version__} {llvm.get_process_triple()}".encode())
    for source in sorted(Path(__file__).parent.rglob("*.py")):
        key.update(source.read_bytes())
    name = f"engine-{key.hexdigest()[:24]}"
    with suppress(OSError, RuntimeError):  # The second is for a user who has no home.
        stored = (cache_folder() / name).read_bytes()
        checksum, code = stored[:_CHECKSUM_SIZE], stored[_CHECKSUM_SIZE:]
        if hashlib.sha256(code).digest() == checksum:
            return code
    code = _compile(target)
    try:
        folder = cache_folder()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with NamedTemporaryFile(dir=folder, delete=False) as file:
            file.write(hashlib.sha256(code).digest() + code)
        Path(file.name).replace(folder / name)
    except (OSError, RuntimeError) as error:
        _log.warning(
            "the kernels can't be kept (%s), so every run will compile them. Set XDG_CACHE_HOME "
            "to a folder that can be written.",
            error,
        )
    return code


def _compile(target: Target) -> bytes:
    _log.info("compiling the engine's kernels for this CPU, which is done only once")
    environment = {name: x for name, x in os.environ.items() if not name.startswith("NUMBA_")}
    environment |= target.as_environment()
    environment["NUMBA_OPT"] = "0"  # The compiler optimises them all together, at the end.
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
    package_root = Path(__file__).parents[2]
    command = [sys.executable, "-m", "asyncrl.engine.compiler"]
    done = subprocess.run(
        command, env=environment, cwd=package_root, stdin=subprocess.DEVNULL, capture_output=True
    )
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip()[-2000:]
        raise UsageError(
            f"the engine's kernels could not be compiled for this CPU ({target.cpu}). Set "
            f"learner.engine=torch to train without them.\n{reason}"
        )
    return done.stdout
