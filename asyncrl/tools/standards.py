"""Ask Gymnasium's and PettingZoo's own checkers, and add a remedy to what they say."""

import io
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from gymnasium.utils import passive_env_checker as gymnasium_checker

from asyncrl.envs.proxy_wrappers import takes_turns
from asyncrl.tools.findings import Problem

_CYCLES = 20
_CONVERT = "Return np.asarray(observation, dtype=space.dtype). Until then, asyncrl converts it."
_REMEDIES = {
    "obs returned": _CONVERT,
    "signal": "Return bool(terminated) and bool(truncated).",
    "reward": "Return float(reward).",
    "dictionary": "Return a dict as info, even an empty one.",
    "values are equal": "Widen those bounds, unless the entries are meant to be constant.",
}
_USUAL = "Training may work all the same, but other libraries can differ."
# The trial says these more exactly.
_COVERED = "is not within the observation space", "NaN value", "inf value"


def check_spaces(env: Any) -> Iterator[Problem]:
    yield from _ask(partial(gymnasium_checker.check_observation_space, env.observation_space))
    yield from _ask(partial(gymnasium_checker.check_action_space, env.action_space))


def check_result(env: Any, call: str, result: Any) -> Iterator[Problem]:
    """The checker gets an echo of the result, so that a coroutine env can be checked too."""
    echo: Any = SimpleNamespace(
        observation_space=env.observation_space,
        reset=lambda seed=None, options=None: result,
        step=lambda action: result,
    )
    if call == "reset":
        return _ask(partial(gymnasium_checker.env_reset_passive_checker, echo))
    return _ask(partial(gymnasium_checker.env_step_passive_checker, echo, None))


def check_agents(env: Any) -> Iterator[Problem]:
    """Only failures count. PettingZoo's warnings are of style, such as how agents are named."""
    try:
        tests = import_module("pettingzoo.test")
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
            (tests.api_test if takes_turns(env) else tests.parallel_api_test)(env, _CYCLES)
    except ImportError as error:
        remedy = f"Install it with: pip install {str(error.name).partition('.')[0]}"
        yield Problem(f"can't be put to PettingZoo's checker, which needs {error.name}", remedy)
    except Exception as error:
        yield Problem(f"fails PettingZoo's checker: {error!r}", _USUAL)


def _ask(checker: Callable[[], object]) -> Iterator[Problem]:
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            checker()
        except Exception as error:
            warnings.warn(str(error), stacklevel=1)
    for warning in caught or ():
        text = re.sub(r"\x1b\[\d+m|WARN: ", "", str(warning.message)).strip().rstrip(".")
        if not any(sign in text for sign in _COVERED):
            remedy = next((own for sign, own in _REMEDIES.items() if sign in text), _USUAL)
            text = re.sub(r"by the `\w+\(\)` method ", "", text)  # Once will do for both.
            yield Problem(f"is faulted by Gymnasium's checker: {text}", remedy)
