#!/bin/bash
# Try train.sbatch on a real Slurm of one node, which lasts as long as this script.
# Run it as root on Debian, with asyncrl on PATH. See docs/clusters.md.
set -euo pipefail

here=$(dirname "$(realpath "$0")")

fail() { echo "error: $*" >&2; exit 1; }

# await SECONDS COMMAND...
await() {
    local deadline=$((SECONDS + $1))
    until "${@:2}" &>/dev/null; do
        if ((SECONDS > deadline)); then
            tail --lines=30 ./*.log >&2
            fail "waited $1 s in vain for: ${*:2}"
        fi
        sleep 1
    done
}

install_slurm() {
    if ! hash munged slurmctld slurmd sbatch ip 2>/dev/null; then
        apt-get update
        DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
            slurm-wlm munge iproute2
    fi
}

# Slurm resolves no name on a host that has only loopback. Both ends of this pair stay in here.
make_network() {
    hostname node
    ip link add near type veth peer name far
    ip address add 192.0.2.1/24 dev near
    for link in lo near far; do ip link set "$link" up; done
    printf '127.0.0.1 localhost\n192.0.2.1 node\n' >hosts
    mount --bind hosts /etc/hosts
}

start_slurm() {
    mungekey --create --keyfile="$PWD/munge.key"
    munged --force --key-file="$PWD/munge.key" --socket="$PWD/munge.socket" \
        --pid-file="$PWD/munge.pid" --seed-file="$PWD/munge.seed" --log-file="$PWD/munge.log"
    mkdir state spool
    export SLURM_CONF=$PWD/slurm.conf
    cat >"$SLURM_CONF" <<END
ClusterName=trial
SlurmctldHost=node
SlurmUser=root
# A requeued job waits for its credential to expire, which by default takes two minutes.
AuthInfo=socket=$PWD/munge.socket,cred_expire=10
StateSaveLocation=$PWD/state
SlurmdSpoolDir=$PWD/spool
SlurmctldPidFile=$PWD/slurmctld.pid
SlurmdPidFile=$PWD/slurmd.pid
SlurmctldLogFile=$PWD/slurmctld.log
SlurmdLogFile=$PWD/slurmd.log
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=2
# The node has three CPUs, whatever this host has.
SlurmdParameters=config_overrides
NodeName=node CPUs=3
PartitionName=all Nodes=node Default=YES
END
    slurmctld
    slurmd
    await 60 node_is_idle
}

node_is_idle() { [[ $(sinfo --noheader --format=%T) == idle ]]; }
job_field() { scontrol show job "$job" | grep --only-matching --perl-regexp "\b$1=\K\S+"; }
job_has_ended() { [[ $(job_field JobState) =~ ^(COMPLETED|FAILED|CANCELLED|TIMEOUT|NODE_FAIL)$ ]]; }

# Slurm's shortest limit is a minute. The margin leaves 25 s of that, for a run that needs 35.
try_job() {
    job=$(MARGIN=35 sbatch --parsable --ntasks=3 --cpus-per-task=1 --time=1 --output=job.log \
        "$here/train.sbatch" "runs/a trial" --env CartPole-v1 --stop seconds=35)
    echo "submitted job $job to $(sinfo --version), and waiting for it"
    await 600 job_has_ended
    cat job.log

    local ending requeues joined
    ending="$(job_field JobState) $(job_field ExitCode)"
    requeues=$(job_field Restarts)
    joined=$(awk '/^attempt / { n = $2 } / joined, with/ { print n }' job.log | uniq | wc --lines)
    [[ $ending == "COMPLETED 0:0" ]] || fail "the job ended as $ending."
    ((requeues > 0)) || fail "the job was never requeued."
    ((joined > 1)) || fail "guests joined in $joined of $((requeues + 1)) attempts."
    grep --quiet "^resuming from" job.log || fail "no attempt went on from a checkpoint."
    grep --quiet "^the run met its stop rule" job.log || fail "the run did not finish."
    ! grep --quiet --file="runs/a trial/token" ./*.log || fail "the token is in a log."
    echo "passed: the run finished in $((requeues + 1)) attempts, and guests joined in $joined"
}

if (($$ == 1)) && [[ ${1:-} == --inside ]]; then
    cd "$2"
    export TMPDIR=$PWD
    unset "${!SLURM_@}" "${!SBATCH_@}" # They might point at some other cluster.
    make_network
    start_slurm
    try_job
else
    ((EUID == 0)) || fail "run this as root, which Slurm's daemons and the namespaces need."
    hash asyncrl 2>/dev/null || fail "asyncrl is not on PATH. Activate its environment."
    install_slurm
    scratch=$(mktemp --directory)
    trap 'rm -rf "$scratch"' EXIT
    # When the first process of a PID namespace ends, the kernel ends all the others.
    setpriv --pdeathsig KILL unshare --net --uts --ipc --pid --mount-proc --kill-child \
        bash "$here/try-locally.sh" --inside "$scratch" &
    trap 'kill -KILL $!; exit 1' INT TERM HUP
    wait $!
fi
