"""Name what held a run back, and the setting that would relieve it."""

from collections.abc import Mapping

from asyncrl.actors.platform import granted_cpus
from asyncrl.config.registry import declared
from asyncrl.config.resolve import TrainingPlan
from asyncrl.runtime.build import Acting
from asyncrl.runtime.placement import acts_with_envs
from asyncrl.stats.utilisation import ENVS_BUSY, INFERENCE_BUSY, LEARNER_BUSY

_BUSY = 0.6  # A role with less than this share mostly waits for the others.
_FULL = 0.85  # Of the CPUs.


def find_bottleneck(
    plan: TrainingPlan, utilisation: Mapping[str, float], cores: float
) -> str | None:
    """`utilisation` is of the whole invocation, and `cores` how many it kept busy of late."""
    if not {ENVS_BUSY, INFERENCE_BUSY, LEARNER_BUSY} <= utilisation.keys():
        return None
    envs, inference, learner = (
        utilisation[ENVS_BUSY],
        utilisation[INFERENCE_BUSY],
        utilisation[LEARNER_BUSY],
    )
    settings, acting = plan.settings, Acting.of(plan)
    with_envs = acts_with_envs(plan, digests=acting.digests, lockstep=settings.deterministic)
    sampling = envs + inference if with_envs else max(envs, inference)
    has_room = cores < _FULL * granted_cpus()
    if max(sampling, learner) < _BUSY or (acting.keeps_pace and min(sampling, learner) > 0.25):
        what = "waiting, of each role for the others"
        is_in_turn = acting.keeps_pace and not settings.deterministic
        remedy = "set learn.max_lag=1" if is_in_turn else "raise envs, so that more is under way"
    elif learner >= sampling:
        what, remedy = "the learner", _relieve_learner(plan, has_room=has_room)
    elif inference > envs:
        what = "inference"
        remedy = "raise envs, so that it acts for more at once"
        if not (with_envs or settings.deterministic):
            remedy = "set inference.place=worker, or device=cuda"
    else:
        what = "the envs"
        remedy = "raise workers and envs" if has_room else "add hosts, with listen"
        if settings.vectorize == "sync" and cores < plan.workers * envs / 2:
            remedy = "raise envs, as they mostly wait; and if they block, set vectorize=threads"
    joint = " +" if with_envs else ","
    shares = f"envs {envs:.0%}{joint} inference {inference:.0%}, learner {learner:.0%}"
    return f"busy: {shares}. The bottleneck was {what}. To go faster, {remedy}"


def _relieve_learner(plan: TrainingPlan, *, has_room: bool) -> str:
    settings, ways = plan.settings, []
    if has_room and settings.learner.threads and not settings.deterministic:
        ways.append("set learner.threads=null, so that it tries more")
    work = "train_ratio" if Acting.of(plan).is_off_policy else "epochs"
    if hasattr(plan.learn, work):
        ways.append(f"lower learn.{work}")
    if settings.device == "cpu":
        ways.append("set device=cuda")
    elif declared(plan.algorithm, "shares_batches"):
        ways.append("raise learners")
    return ", or ".join(ways) or "use a smaller model"
