"""Name what held a run back, and the setting that would relieve it."""

from collections.abc import Mapping

from asyncrl.actors.platform import granted_cpus
from asyncrl.config.registry import declared
from asyncrl.config.specs import TrainingSpec
from asyncrl.runtime.placement import acts_in_workers
from asyncrl.stats.usage import count_gpus
from asyncrl.stats.utilisation import ENVS_BUSY, INFERENCE_BUSY, LEARNER_BUSY

_BUSY = 0.6  # A role that is busy for less of the time mostly waits for the others.
_TAKING_TURNS = 0.25  # If both sides are busy for more, and never at once, each holds the other up.
_FULL = 0.85  # Of the CPUs.
_SLOW_UPDATE = 0.005  # Seconds. A quicker update is mostly calls into torch, which a GPU needs too.


def find_bottleneck(
    spec: TrainingSpec, utilisation: Mapping[str, float], cores: float, update_rate: float
) -> str | None:
    """Return a line of advice, unless some role has not been heard from.

    `utilisation` is of the whole invocation, and `cores` is how many it kept busy of late.
    `update_rate` is the learner's updates a second.
    """
    if not {ENVS_BUSY, INFERENCE_BUSY, LEARNER_BUSY} <= utilisation.keys():
        return None
    envs = utilisation[ENVS_BUSY]
    inference = utilisation[INFERENCE_BUSY]
    learner = utilisation[LEARNER_BUSY]
    settings = spec.settings
    keeps_pace = spec.traits.keeps_pace
    is_colocated = _acts_where_envs_step(spec)
    sampling = envs + inference if is_colocated else max(envs, inference)
    has_room = cores < _FULL * granted_cpus()

    if max(sampling, learner) < _BUSY or (keeps_pace and min(sampling, learner) > _TAKING_TURNS):
        what = "waiting, of each role for the others"
        remedy = "raise envs, so that more is under way"
        if keeps_pace and not settings.deterministic:
            remedy = "set learn.max_lag=1"
    elif learner >= sampling:
        what = "the learner"
        is_slow = learner > _SLOW_UPDATE * update_rate
        remedy = _relieve_learner(spec, has_room=has_room, has_slow_updates=is_slow)
    elif inference > envs:
        what = "inference"
        remedy = "raise envs, so that it acts for more at once"
        if not (is_colocated or settings.deterministic):
            remedy = "set inference.place=worker"
    else:
        what = "the envs"
        remedy = "raise workers and envs" if has_room else "add hosts, with listen"
        if settings.vectorize == "sync" and cores < spec.workers * envs / 2:
            remedy = "raise envs, as they mostly wait; and if they block, set vectorize=threads"
    joint = " +" if is_colocated else ","
    busy = f"envs {envs:.0%}{joint} inference {inference:.0%}, learner {learner:.0%}"
    return f"busy: {busy}. The bottleneck was {what}. To go faster, {remedy}"


def _acts_where_envs_step(spec: TrainingSpec) -> bool:
    """Say whether each process that steps envs also acts for them, so that the two times add up."""
    if spec.settings.deterministic:
        return False
    return not spec.uses_processes or acts_in_workers(spec, spec.traits)


def _relieve_learner(spec: TrainingSpec, *, has_room: bool, has_slow_updates: bool) -> str:
    settings = spec.settings
    ways = []
    if has_room and settings.learner.threads and not settings.deterministic:
        ways.append("set learner.threads=null, so that it may use every CPU")
    work = "epochs" if spec.traits.on_policy else "train_ratio"
    if work in settings.learn and settings.learn.get("online", True):  # Offline, it has no ratio.
        ways.append(f"lower learn.{work}")
    shares_batches = declared(spec.algorithm, "shares_batches")
    first_gpu = int(settings.device.partition(":")[2] or 0)
    if has_slow_updates and (shares_batches or work in settings.learn):  # It takes gradient steps.
        if settings.device == "cpu" and count_gpus():
            ways.append("set device=cuda")
        elif shares_batches and count_gpus() > first_gpu + settings.learners:
            ways.append("raise learners")
    return ", or ".join(ways) or "use a smaller model"
