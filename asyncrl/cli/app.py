"""The commands and their flags. Each imports what it needs when it runs, so `--help` is quick."""

import os
import sys
from bdb import BdbQuit
from pathlib import Path
from typing import Annotated

import typer

from asyncrl.errors import RunFailed, UsageError
from asyncrl.safe_text import safe_text

_NEEDS_POSIX = (
    "asyncrl needs Linux or macOS. On Windows, use WSL: run `wsl --install`, and install asyncrl "
    "in its shell."
)

app = typer.Typer(
    help="Train, evaluate and deploy reinforcement-learning policies.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Env = Annotated[
    str | None,
    typer.Option(
        "--env",
        metavar="ENV",
        help="A Gymnasium or PettingZoo id, module:Id, package.module:Name or file.py:Name.",
    ),
]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Any setting, as in learn.lr=1e-3."),
]
Configs = Annotated[
    list[str] | None,
    typer.Option("--config", metavar="FILE_OR_JSON", help="Settings, as YAML or JSON."),
]
Trust = Annotated[
    bool, typer.Option("--trust", help="Accept the code and variables that another's run names.")
]
TimeLimit = Annotated[
    float | None,
    typer.Option(metavar="SECONDS", help="Save and exit 75 if the work is unfinished by then."),
]
Debug = Annotated[
    bool, typer.Option("--debug", help="Run everything in this process, for a debugger.")
]


@app.command(epilog="`asyncrl settings --algo NAME` lists every setting.")
def train(
    env: Env = None,
    algo: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="ppo (the default), appo, impala, a3c, es, ars, dqn, ddpg, td3, sac, xqc, iql, bc "
            "or yours.",
        ),
    ] = None,
    dir: Annotated[
        Path | None,
        typer.Option("--dir", metavar="DIR", help="The run's folder. A run in it is resumed."),
    ] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="By default, a random one.")] = None,
    seeds: Annotated[
        str | None, typer.Option(metavar="0-4", help="Train one run for each, in DIR/seed-N.")
    ] = None,
    config: Configs = None,
    assignments: Assignments = None,
    stop: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="steps, seconds, iterations, return or any metric."),
    ] = None,
    time_limit: TimeLimit = None,
    restore: Annotated[
        Path | None, typer.Option(metavar="CHECKPOINT", help="Go on from another run's checkpoint.")
    ] = None,
    listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Let other hosts join. Port 0 is any.")
    ] = None,
    simulators: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Learn from simulators that call in.")
    ] = None,
    launcher: Annotated[
        str | None, typer.Option(metavar="NAME", help="ray, to have Ray place the workers.")
    ] = None,
    trust: Trust = False,
    debug: Debug = False,
    # The rest are RLlib's. The last ones ask for what is always so here, and are ignored.
    run: Annotated[str | None, typer.Option(hidden=True)] = None,
    local_dir: Annotated[Path | None, typer.Option(hidden=True)] = None,
    checkpoint_freq: Annotated[int, typer.Option(hidden=True)] = 0,
    ignored: Annotated[
        bool, typer.Option("--checkpoint-at-end", "--no-ray-ui", hidden=True)
    ] = False,
) -> None:
    """Train a policy, or resume training one."""
    from asyncrl.cli import rllib
    from asyncrl.cli.commands import run_train
    from asyncrl.config.layers import Layer
    from asyncrl.config.sources import read_assignments, read_config

    flags: dict[str, object] = {
        "env": env,
        "algo": algo or run,
        "dir": dir or local_dir,
        "seed": seed,
        "restore": restore,
        "every.save_iterations": checkpoint_freq or None,
        "time_limit": time_limit,
        "listen": listen,
        "simulators.listen": simulators,
        "launcher": launcher,
        "trust": trust or None,
        "debug": debug or None,
    }
    files = [read_config(text) for text in config or []]
    layers = [
        *(rllib.translate_config(layer, run) if run else layer for layer in files),
        Layer("the flags", {key: value for key, value in flags.items() if value is not None}),
        *read_assignments("--set", assignments or []),
    ]
    for rule in stop or []:
        if rule.lstrip().startswith("{"):
            layers.append(rllib.translate_stop(read_config(rule, "--stop")))
        else:
            layers += read_assignments("--stop", [rule], prefix="stop")
    if seeds is None:
        raise typer.Exit(run_train(layers))
    from asyncrl.cli.sweep import run_seeds

    raise typer.Exit(run_seeds(layers, seeds))


@app.command()
def sweep(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="Settings, with any sections search and sweep.")
    ],
    dir: Annotated[
        Path | None,
        typer.Option("--dir", metavar="DIR", help="By default, runs/ and the file's name."),
    ] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Any setting, as in sweep.trials=50."),
    ] = None,
    time_limit: TimeLimit = None,
    launcher: Annotated[
        str | None, typer.Option(metavar="NAME", help="ray, to have Ray place the trials.")
    ] = None,
) -> None:
    """Search for the settings that learn best, or resume that search."""
    from asyncrl.cli.sweep import run_sweep_command
    from asyncrl.config.layers import Layer
    from asyncrl.config.sources import read_assignments, read_config

    given = {"dir": dir, "time_limit": time_limit, "launcher": launcher}
    flags = Layer("the flags", {key: value for key, value in given.items() if value is not None})
    layers = [read_config(file), flags, *read_assignments("--set", assignments or [])]
    raise typer.Exit(run_sweep_command(file, layers))


@app.command("import")
def import_model(
    file: Annotated[Path, typer.Argument(metavar="MODEL.ZIP")],
    env: Env = None,
    dir: Annotated[
        Path | None, typer.Option("--dir", metavar="DIR", help="The new run's folder.")
    ] = None,
    config: Configs = None,
    assignments: Assignments = None,
) -> None:
    """Turn a Stable-Baselines3 model into a run."""
    from asyncrl.cli.importing import run_import
    from asyncrl.config.layers import Layer
    from asyncrl.config.sources import read_assignments, read_config

    given = {"env": env, "dir": dir}
    flags = Layer("the flags", {key: value for key, value in given.items() if value is not None})
    layers = [*map(read_config, config or []), flags, *read_assignments("--set", assignments or [])]
    raise typer.Exit(run_import(file, layers))


@app.command()
def join(
    address: Annotated[str, typer.Argument(metavar="HOST:PORT")],
    workers: Annotated[
        int | None, typer.Option(metavar="N", help="By default, one for each CPU.")
    ] = None,
    envs: Annotated[
        int | None,
        typer.Option(metavar="N", help="In all. By default, as many a worker as the head has."),
    ] = None,
    role: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Take over replay, inference or learner instead."),
    ] = None,
    env: Env = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="For this host, as in env_config.port=9."),
    ] = None,
    allow_code: Annotated[
        bool, typer.Option("--allow-code", help="Run any code that the head sends.")
    ] = False,
    allow_env: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Let the head's settings use this variable."),
    ] = None,
    no_tls: Annotated[
        bool, typer.Option("--no-tls", help="For a head with cluster.tls=false.")
    ] = False,
) -> None:
    """Add this host to a run. Set ASYNCRL_TOKEN to the run's token first."""
    from asyncrl.cli.commands import run_join
    from asyncrl.config.layers import Layer
    from asyncrl.config.sources import read_assignments

    flags = {
        "workers": workers,
        "envs": envs,
        "role": role,
        "env": env,
        "allow_code": allow_code,
        "allow_env": allow_env,
        "tls": not no_tls,
    }
    given = {key: value for key, value in flags.items() if value is not None}
    layers = [Layer("the flags", given), *read_assignments("--set", assignments or [])]
    raise typer.Exit(run_join(address, layers))


@app.command()
def evaluate(
    source: Annotated[Path, typer.Argument(metavar="RUN_OR_CHECKPOINT")],
    episodes: Annotated[int | None, typer.Option(metavar="N", help="By default, 10.")] = None,
    steps: Annotated[int | None, typer.Option(metavar="N", help="Play N steps of one env.")] = None,
    env: Env = None,
    explore: Annotated[
        bool, typer.Option("--explore", help="Sample actions, instead of acting greedily.")
    ] = False,
    assignments: Assignments = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object alone.")] = False,
    against: Annotated[
        str | None,
        typer.Option(metavar="OPPONENT", help="'random', another run or a class, to play."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write each episode to a file here.")
    ] = None,
    video: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Record a video of one env: .mp4, .webm or .gif."),
    ] = None,
    config: Annotated[
        str | None, typer.Option(metavar="FILE_OR_JSON", help="Settings, as YAML or JSON.")
    ] = None,
    trust: Trust = False,
    debug: Debug = False,
    # The rest are RLlib's. Nothing is rendered here anyway, so the last is ignored.
    run: Annotated[str | None, typer.Option(hidden=True)] = None,
    ignored: Annotated[bool, typer.Option("--no-render", hidden=True)] = False,
) -> None:
    """Play a trained policy, and print its returns."""
    from asyncrl.cli import rllib
    from asyncrl.cli.commands import run_evaluate
    from asyncrl.config.layers import Layer
    from asyncrl.config.sources import read_assignments, read_config
    from asyncrl.rollouts.evaluate import Request

    file = read_config(config or "{}")
    layers = [
        rllib.translate_config(file, run, trains=False) if run else file,
        Layer("--env", {"env": env} if env else {}),
        Layer("--trust", {"trust": True} if trust else {}),
        Layer("--debug", {"debug": True} if debug else {}),
        *read_assignments("--set", assignments or []),
    ]
    if run:  # In RLlib, 0 is no limit.
        episodes = episodes or None
        steps = steps or None
    request = Request(episodes, steps, explore or None, against, out, video)
    raise typer.Exit(run_evaluate(source, layers, request, as_json=as_json))


@app.command()
def serve(
    source: Annotated[Path, typer.Argument(metavar="RUN_OR_CHECKPOINT")],
    listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="By default, 127.0.0.1:7470.")
    ] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="A setting, as in record.dir=episodes."),
    ] = None,
    trust: Trust = False,
) -> None:
    """Answer outside simulators, with a run's newest checkpoint."""
    from asyncrl.cli.commands import run_serve
    from asyncrl.config.layers import Layer
    from asyncrl.config.sources import read_assignments

    given = {"listen": listen, "trust": trust}
    flags = Layer("the flags", {key: value for key, value in given.items() if value})
    raise typer.Exit(run_serve(source, [flags, *read_assignments("--set", assignments or [])]))


@app.command()
def export(
    source: Annotated[Path, typer.Argument(metavar="RUN_OR_CHECKPOINT")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="What to write.")] = Path("policy.onnx"),
    actor: Annotated[
        str | None, typer.Option(metavar="AGENT", help="Whose policy, if there are several.")
    ] = None,
    trust: Trust = False,
) -> None:
    """Write a trained policy as ONNX."""
    from asyncrl.cli.process import open_console
    from asyncrl.deploy.export import export

    with open_console() as console:
        export(source, out, actor=actor, trust=trust)
        console.print(f"wrote {out}, with which onnxruntime acts as the policy does")


@app.command()
def check(
    env: Annotated[str | None, typer.Argument(metavar="ENV")] = None,
    config: Configs = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="A setting, as in env_config.level=2."),
    ] = None,
) -> None:
    """Try an env, and suggest how to train on it."""
    from asyncrl.cli.check import run_check
    from asyncrl.config.layers import Layer
    from asyncrl.config.sources import read_assignments, read_config

    layers = [*map(read_config, config or []), Layer("ENV", {"env": env} if env else {})]
    given = {"--env": [env] if env else [], "--config": config or [], "--set": assignments or []}
    flags = [word for flag, values in given.items() for value in values for word in (flag, value)]
    raise typer.Exit(run_check(layers + read_assignments("--set", assignments or []), flags))


@app.command()
def settings(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[NAME]...", help="Only these, or these sections.")
    ] = None,
    algo: Annotated[str, typer.Option(metavar="NAME", help="Whose settings.")] = "ppo",
    env: Annotated[
        str | None, typer.Option("--env", metavar="ENV", help="Apply this env's preset.")
    ] = None,
) -> None:
    """List every setting, with its default and meaning."""
    from asyncrl.cli.listing import describe_settings
    from asyncrl.cli.process import open_console

    with open_console(is_result=True) as console:
        console.print(describe_settings(algo, env, names or []))


@app.command()
def plot(
    folders: Annotated[
        list[Path], typer.Argument(metavar="DIR...", help="Runs, or folders of runs.")
    ],
    out: Annotated[Path, typer.Option(metavar="FILE", help="A .png or .svg.")] = Path("curves.png"),
    metric: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="By default, episode_return.")
    ] = None,
    x: Annotated[
        str, typer.Option("--x", metavar="NAME", help="Or seconds, or any metric.")
    ] = "env_steps",
) -> None:
    """Draw learning curves, with bands over seeds."""
    from asyncrl.cli.results import run_plot

    run_plot(folders, out, metric or [], x)


@app.command()
def compare(
    folders: Annotated[
        list[Path], typer.Argument(metavar="DIR...", help="Runs, or folders of runs.")
    ],
    metric: Annotated[
        str | None, typer.Option(metavar="NAME", help="By default, the return.")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="A .png or .svg.")] = None,
) -> None:
    """Set experiments side by side, with intervals over their seeds."""
    from asyncrl.cli.results import run_compare

    run_compare(folders, metric, out)


@app.command()
def status(dir: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    """Show how a run is going, or how it ended."""
    from asyncrl.cli.status import describe

    print(safe_text(describe(dir.expanduser())))


def main() -> None:
    """Run the command line. Exit with status 2 for a `UsageError`, and 1 for `RunFailed`."""
    if os.name == "nt":
        print(f"error: {_NEEDS_POSIX}", file=sys.stderr)
        sys.exit(2)
    arguments = sys.argv[1:]
    del sys.argv[1:]  # They are not for an env that parses the command line too.
    try:
        app(arguments, prog_name="asyncrl")
    except BdbQuit:  # The user has quit the debugger, which counts as Ctrl-C.
        sys.exit(130)
    except (UsageError, RunFailed) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
