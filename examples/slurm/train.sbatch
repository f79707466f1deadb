#!/bin/bash
# Train on Slurm, in as many attempts as it takes. See docs/clusters.md.
#
#     sbatch examples/slurm/train.sbatch runs/a --env CartPole-v1 --stop steps=1e8
#
# The first argument is the run's folder. The rest go to `asyncrl train`.
#
#SBATCH --job-name=asyncrl
#SBATCH --ntasks=4
#SBATCH --cpus-per-task=4
#SBATCH --time=1:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

refuse() { echo "error: $*" >&2; exit 2; }

[[ ${1:--} != -* ]] || refuse "give the run's folder first, and then the flags of asyncrl train."
dir=$1
shift
cpus=${SLURM_CPUS_PER_TASK:-1}
margin=${MARGIN:-120} # Seconds in which to save and requeue.

limit=()
end=$(SLURM_TIME_FORMAT=%s squeue --noheader --jobs="$SLURM_JOB_ID" --format=%e)
if [[ $end =~ ^[0-9]+$ ]]; then # Or else the job has no limit.
    seconds=$((end - $(date +%s) - margin))
    ((seconds > 0)) || refuse "MARGIN=$margin leaves no time to train. Lower it, or raise --time."
    limit=(--time-limit "$seconds")
fi

# The last attempt's address is there until this head replaces it, and may name another node.
address_written() { stat --format=%y "$dir/address" 2>/dev/null || true; }
stale=$(address_written)
head_has_listened() { [[ $(address_written) != "$stale" ]]; }

# The guests are this job's own, so they may expand the variables that its flags and files name.
variables_in() {
    for word; do
        printf '%s\n' "$word"
        [[ ! -f ${word#--config=} ]] || cat "${word#--config=}"
    done | grep -aoP '\$\{env:\K\w+' | sort -u
}

# Task 0 is on this node, and leaves its CPUs to the head unless it is the only task. Asking srun
# for one task fewer won't do: it might leave out some other node.
(
    until head_has_listened; do sleep 0.5; done
    mapfile -t allowed < <(variables_in "$dir/config.yaml" "$@" | sed 's/^/--allow-env=/')
    ASYNCRL_TOKEN=$(<"$dir/token") exec srun --export=ALL --cpus-per-task="$cpus" --wait=0 \
        --kill-on-bad-exit=0 bash -c '((SLURM_PROCID == 0 && SLURM_NTASKS > 1)) || exec "$@"' - \
        asyncrl join "$(<"$dir/address")" --workers "$cpus" "${allowed[@]}"
) &
guests=$!

# Slurm sends SIGTERM to the head too, but would kill it as it saves if this script ended first.
terminated=false
trap terminated=true TERM
echo "attempt $((${SLURM_RESTART_COUNT:-0} + 1)) of job $SLURM_JOB_ID"
status=0
asyncrl train --listen 0.0.0.0:0 --set envs=0 "${limit[@]}" "$@" --dir "$dir" || status=$?

# The guests of an unfinished run would wait for it. Ask them to leave, so that their envs close.
if head_has_listened; then
    $terminated || scancel --quiet --signal=TERM "$SLURM_JOB_ID" || true # It spares this script.
    timeout 15 tail --pid="$guests" --follow /dev/null || true
fi
kill "$guests" 2>/dev/null || true

if ((status == 75)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
