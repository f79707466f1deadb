"""Draw curves: a panel for each env and metric."""

import io
import math
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from asyncrl.errors import UsageError
from asyncrl.files import replace_file
from asyncrl.tools.curves import Curve

_FORMATS = "png", "svg"
_COLUMNS, _MAX_PANELS, _COLOURS, FEW = 3, 48, 10, 5
_INCHES, _LINE = (5.4, 3.6), 0.2


def draw(curves: Sequence[Curve], x: str, file: Path) -> None:
    if (kind := file.suffix.lower()[1:]) not in _FORMATS:
        raise UsageError(f"can't tell the format of {file}. End its name in .png or .svg.")
    panels: dict[tuple[str, str], list[Curve]] = {}
    for curve in curves:
        panels.setdefault((curve.env, curve.metric), []).append(curve)
    if len(panels) > _MAX_PANELS:
        raise UsageError(f"that makes over {_MAX_PANELS} panels. Give fewer envs or metrics.")
    columns = 2 if len(panels) == 4 else min(len(panels), _COLUMNS)
    rows, labels = math.ceil(len(panels) / columns), list(dict.fromkeys(c.label for c in curves))
    most = max(map(len, panels.values()))
    # Labels are users' text, so a dollar sign begins no formula.
    with matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none"}):
        figure = Figure(
            (_INCHES[0] * columns, (_INCHES[1] + _LINE * most) * rows), 130, layout="constrained"
        )
        for number, ((env, metric), own) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(rows, columns, number, title=env, xlabel=x, ylabel=metric)
            _draw_panel(axes, own, labels)
        figure.savefig(picture := io.BytesIO(), format=kind)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        replace_file(file, picture.getvalue(), durably=False)
    except OSError as error:
        raise UsageError(f"can't write {file}: {error.strerror}. Give another --out.") from None


def _draw_panel(axes: Axes, curves: Sequence[Curve], labels: Sequence[str]) -> None:
    """A label has the same look in every panel."""
    lines = []
    for curve in curves:
        lap, place = divmod(labels.index(curve.label), _COLOURS)
        colour, dashes = f"C{place}", ("-", "--", ":")[lap % 3]
        whole = curve.x[curve.is_whole], curve.mean[curve.is_whole]
        marker = "o" if len(whole[0]) < FEW else ""
        lines += axes.plot(*whole, color=colour, linestyle=dashes, marker=marker, markersize=3)
        axes.plot(curve.x, curve.mean, color=colour, linewidth=0.5, alpha=0.6)
        axes.fill_between(curve.x, curve.low, curve.high, color=colour, alpha=0.2, linewidth=0)
    names = [curve.label + f" ({curve.runs} runs)" * (curve.runs > 1) for curve in curves]
    axes.legend(
        lines, names, fontsize="small", loc="upper left", bbox_to_anchor=(0, -0.17), frameon=False
    )
    axes.xaxis.set_major_formatter(EngFormatter(sep="") if axes.get_xlim()[1] > 1e4 else "{x:g}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.3)
