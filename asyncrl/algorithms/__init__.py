"""The built-in algorithms, a file each. All but ES and ARS import torch."""

BUILT_IN = {
    name: f"asyncrl.algorithms.{name}:{name.upper()}"
    for name in (
        *("ppo", "appo", "impala", "a3c", "es", "ars"),
        *("dqn", "ddpg", "td3", "sac", "xqc", "iql", "bc"),
    )
}
