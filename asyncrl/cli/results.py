"""The commands that read runs' results: `plot` and `compare`."""

from importlib.util import find_spec
from pathlib import Path

from asyncrl.errors import how_to_install
from asyncrl.tools.compare import compare
from asyncrl.tools.figures import save_figure
from asyncrl.tools.plot import plot

_USUAL_COMPARISON = Path("comparison.png")


def run_plot(folders: list[Path], out: Path, metrics: list[str], x: str) -> None:
    """Draw the learning curves of the runs in `folders`, and say where the picture is."""
    drawn = plot(*folders, out=out, metrics=metrics or "episode_return", x=x)
    if any(curve.is_sparse for curve in drawn.curves):
        print("some runs have few points. For more, train with --set every.log=0.2")
    print(f"wrote {out}")


def run_compare(folders: list[Path], metric: str | None, out: Path | None) -> None:
    """Print the comparison of the runs in `folders`, and draw it.

    Unless a picture was asked for with `out`, it is no error that matplotlib is missing.
    """
    comparison = compare(*folders, metric=metric)
    print(comparison, end="\n\n", flush=True)
    if out is None and not find_spec("matplotlib"):
        print(f"a picture needs matplotlib. {how_to_install('plot')}")
        return
    out = out or _USUAL_COMPARISON
    save_figure(comparison.figure, out)
    print(f"wrote {out}")
