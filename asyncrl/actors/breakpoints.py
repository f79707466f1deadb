"""Refuse `breakpoint()` where no debugger could have the terminal, and say what to do instead."""

import os
import sys
from typing import Any, NoReturn

from asyncrl.errors import UsageError

REMEDY = "To stop there in a debugger, add --debug, or debug=True."
_TERMINAL_DEBUGGERS = ("", "pdb", "ipdb", "pudb")


def refuse_breakpoints() -> None:
    """From now on, have `breakpoint()` raise `UsageError` in this process.

    It is left alone if it has been turned off, or leads to a debugger that needs no terminal.
    """
    debugger = os.environ.get("PYTHONBREAKPOINT", "").partition(".")[0]
    if debugger in _TERMINAL_DEBUGGERS and sys.breakpointhook is sys.__breakpointhook__:
        sys.breakpointhook = _refuse


def _refuse(*arguments: Any, **keywords: Any) -> NoReturn:
    caller = sys._getframe(1)
    where = f"{caller.f_code.co_filename}, line {caller.f_lineno}"
    raise UsageError(f"a breakpoint was met at {where}. {REMEDY}")
