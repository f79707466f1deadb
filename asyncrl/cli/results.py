"""The commands that read finished runs: `plot` and `compare`."""

from pathlib import Path

from asyncrl.tools.plot import draw, read_curves


def run_plot(folders: list[Path], out: Path, metrics: list[str], x: str) -> None:
    """Draw the learning curves of the runs in `folders`, and say where the picture is."""
    if x == "steps":
        x = "env_steps"
    curves = read_curves(folders, metrics or ["episode_return"], x)
    draw(curves, x, out.expanduser())
    if any(curve.is_sparse for curve in curves):
        print("some runs have few points. For more, train with --set every.log=0.2")
    print(f"wrote {out}")
