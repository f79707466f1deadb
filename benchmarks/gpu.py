"""Race Stable-Baselines3 on a GPU: python benchmarks/gpu.py [WORKLOAD]... [--rounds N]

Both must be installed, with a CUDA build of torch. See docs/gpus.md.
"""

import argparse
from statistics import median

from contestants import OURS, measure

ENTRIES = {
    "sac-pendulum": [("sb3", {"threads": 1}), (OURS, {})],
    "ppo-pong": [("sb3", {"threads": 1}), (OURS, {})],
}


def race(workload: str, rounds: int) -> None:
    """Alternate the entries, and print each one's ratio to the first."""
    entries = ENTRIES[workload]
    rates: list[list[float]] = [[] for _ in entries]
    for seed in range(rounds):
        for (library, setting), own in zip(entries, rates, strict=True):
            on_gpu = setting | {"device": "cuda"}
            own.append(measure(library, workload, seed, on_gpu, own_venv=False).value)
    print(workload)
    for (library, setting), own in zip(entries, rates, strict=True):
        ratios = [rate / peers for rate, peers in zip(own, rates[0], strict=True)]
        spread = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"  {library} {setting}: {median(own):,.0f} a second; ratio {spread}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(ENTRIES))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for name in set(options.workloads) - ENTRIES.keys():
        parser.error(f"unknown workload '{name}'; choose from {', '.join(ENTRIES)}")
    for name in options.workloads:
        race(name, options.rounds)
