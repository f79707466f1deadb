"""`export`, which writes a trained policy as one ONNX file. See docs/deployment.md."""

import logging
import os
from pathlib import Path
from typing import Any

from asyncrl.deploy.spec import SessionSettings, find_policy
from asyncrl.envs.wrapper_statistics import of_observations
from asyncrl.errors import UsageError, import_extra
from asyncrl.files import replace_file
from asyncrl.storage.load_policy import TrainedPolicy

log = logging.getLogger("asyncrl")


def export(
    policy: Any, out: str | os.PathLike[str], *, actor: Any = None, trust: bool = False
) -> None:
    """Write the greedy policy of a run, a checkpoint, or what `load_policy` returned."""
    policy = find_policy(policy, SessionSettings(actor=actor, wrappers=[], trust=trust))
    if not isinstance(policy, TrainedPolicy):
        raise UsageError("only a trained policy can be exported. Give a run or a checkpoint.")
    statistics = of_observations(policy.wrapper_statistics)
    if statistics:
        raise UsageError(
            f"this policy needs the statistics in {', '.join(sorted(statistics))}, a wrapper, "
            "which the file can't hold. Use serve or open_deployment; or train without that "
            "wrapper, as model.normalize_observations does the same."
        )
    data = import_extra("asyncrl.deploy.onnx", "onnx").to_onnx(policy)
    try:
        path = Path(out).expanduser().absolute()
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, data)
    except OSError as error:
        raise UsageError(f"can't write {out}: {error.strerror}. Choose another file.") from None
    if policy.explores:
        log.warning("the file acts greedily, though this run stored that its policy is to sample")
    wrappers = policy.settings["wrappers"]
    if wrappers:
        log.warning("the run's wrappers are not in the file, so apply them yourself: %s", wrappers)
