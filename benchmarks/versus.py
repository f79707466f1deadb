"""Race asyncrl against its peers: python benchmarks/versus.py [WORKLOAD]... [--rounds N]

It installs the peers in .peers/ first. Each library enters with the settings that might suit this
machine, and the entries alternate, each in a fresh process. See docs/performance.md.
"""

import argparse
import math
from statistics import median

from ceilings import ceiling
from contestants import OURS, Measure, install, measure
from peers.workloads import SOLVE, THROUGHPUT, UPDATES

SB3, SBX, RLTOOLS, RLLIB, FACTORY = PEERS = "sb3", "sbx", "rltools", "rllib", "sample_factory"
_CONTINUOUS = "sac-pendulum", "ppo-cheetah"
_OUTCLASSED, _SEEDS = 0.55, 5


def list_entries(workload: str) -> list[tuple[str, dict]]:
    sb3 = [(SB3, {"threads": count}) for count in (1, 2)]
    rltools = [(RLTOOLS, {"threads": count}) for count in (1, 2) if workload in _CONTINUOUS]
    if workload in ("ppo-wide", "ppo-lstm"):  # The first has another workload as its yardstick.
        return [(OURS, {}), *sb3]
    if workload in UPDATES:
        ours = [(OURS, {}), (OURS, {"model.bfloat16": False})]  # The peers are all float32.
        return [*ours, *sb3, (SBX, {}), *rltools, (RLLIB, {"threads": 2})]
    if workload == SOLVE:
        return [(OURS, {}), *sb3, (RLLIB, {"runners": 0, "threads": 1}), (FACTORY, {})]
    ours = [{"workers": count} for count in (1, 2)]
    ours += [{"workers": 2, "learn.max_lag": 0}] * (workload == "ppo-cartpole")
    if workload == "ppo-pong":
        ours = [*ours, {"workers": 1, "model.bfloat16": False}]
    rllib = [(RLLIB, {"runners": runners, "threads": 2}) for runners in (0, 2)]
    factory = [(FACTORY, {"workers": count}) for count in (0, 2)]
    return [*((OURS, setting) for setting in ours), *sb3, (SBX, {}), *rltools, *rllib, *factory]


def race(workload: str, rounds: int, peers: list[str]) -> None:
    """An entry of a slow starter is run only once, if that leaves it far behind another peer."""
    entries = [entry for entry in list_entries(workload) if entry[0] in (OURS, *peers)]
    results: list[list[Measure]] = [[] for _ in entries]
    theirs = [own for (library, _), own in zip(entries, results, strict=True) if library != OURS]

    def speed(own: list[Measure]) -> float:
        return median(m.value for m in own) ** (-1 if workload == SOLVE else 1)

    ceilings = []
    for seed in range(max(rounds, _SEEDS) if workload == SOLVE else rounds):
        ceilings += [ceiling(workload)] if workload != SOLVE else []
        least = _OUTCLASSED * max(speed(own[:1]) for own in theirs) if seed else 0
        for (library, setting), own in zip(entries, results, strict=True):
            if library in (OURS, SB3) or not seed or speed(own[:1]) >= least:
                name = "ppo-cartpole" if workload == "ppo-wide" and library != OURS else workload
                own.append(measure(library, name, seed, setting))

    best = max((own for own in theirs if len(own) == len(results[0])), key=speed)
    print(
        workload,
        "in",
        "s" if workload == SOLVE else "updates/s" if workload in UPDATES else "steps/s",
    )
    for (library, setting), own in zip(entries, results, strict=True):
        ratios = [a.value / b.value for a, b in zip(own, best, strict=False)]
        shares = [m.value / most for m, most in zip(own, ceilings, strict=False)]
        value, share = (
            median(m.value for m in own),
            shares and f"; {median(shares):.0%} of the limit",
        )
        print(
            f"  {library} {setting}: {f'{value:,.1f}' if value < math.inf else 'unsolved'} in "
            f"{len(own)} rounds; ratio {median(ratios):.2f} ({min(ratios):.2f} to "
            f"{max(ratios):.2f}); {max(m.mebibytes for m in own):,.0f} MiB{share or ''}",
            flush=True,
        )


if __name__ == "__main__":
    known = [*THROUGHPUT, *UPDATES, SOLVE]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=known)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer", action="append", choices=PEERS, help="by default, all")
    options = parser.parse_args()
    for name in set(options.workloads) - set(known):
        parser.error(f"unknown workload '{name}'; choose from {', '.join(known)}")
    chosen = [SB3, *(options.peer or PEERS)]
    for peer in chosen:
        install(peer)
    for name in options.workloads:
        race(name, options.rounds, chosen)
