"""Make and save the figures of `plot` and `compare`, which need the extra `plot`.

pyplot is never imported, so no window opens and no figure is kept alive.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from asyncrl.errors import UsageError, import_extra
from asyncrl.files import replace_file

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

COLOURS = 10
"""How many there are in matplotlib's cycle."""
_FORMATS = ("png", "svg")
_DOTS_PER_INCH = 130


@contextmanager
def open_figure(size: tuple[float, float]) -> Iterator["Figure"]:
    """Yield a new figure, to be drawn on within the block. Its size is in inches."""
    with _plain_text():
        from matplotlib.figure import Figure

        yield Figure(figsize=size, dpi=_DOTS_PER_INCH, layout="constrained")


def style_axes(axes: "Axes") -> None:
    """Give a finished panel a light grid, and short numbers such as 200k on a long x axis."""
    from matplotlib.ticker import EngFormatter

    _, largest_x = axes.get_xlim()
    axes.xaxis.set_major_formatter(EngFormatter(sep="") if largest_x > 1e4 else "{x:g}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.3)


def render(figure: "Figure", file_format: str) -> bytes:
    """Return the bytes of a figure's picture."""
    picture = io.BytesIO()
    with _plain_text():
        figure.savefig(picture, format=file_format)
    return picture.getvalue()


def save_figure(figure: "Figure", out: str | Path) -> None:
    """Write a figure to a file, in the format that its name ends in."""
    file = Path(out).expanduser()
    file_format = file.suffix.lower().removeprefix(".")
    if file_format not in _FORMATS:
        raise UsageError(f"can't tell the format of {file}. End its name in .png or .svg.")
    picture = render(figure, file_format)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        replace_file(file, picture, durably=False)
    except OSError as error:
        raise UsageError(f"can't write {file}: {error.strerror}. Give another --out.") from None


@contextmanager
def _plain_text() -> Iterator[None]:
    """Labels are users' text, so within this block a dollar sign begins no formula."""
    matplotlib = import_extra("matplotlib", "plot")
    with matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none"}):
        yield
