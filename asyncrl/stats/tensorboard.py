"""The sink that writes TensorBoard's event files."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary
from tensorboard.summary.writer.event_file_writer import EventFileWriter

_BINS = 30


class TensorBoard:
    """A sink that writes a run's metrics to `tensorboard/` in its folder.

    Numbers are scalars; histograms and a report's arrays are histograms. Time is `env_steps`.
    """

    def __init__(self, folder: Path) -> None:
        self._writer = EventFileWriter(str(folder / "tensorboard"))

    def write(self, values: Mapping[str, Any]) -> None:
        """Write one row of metrics, and flush it."""
        summary = Summary()
        for tag, value in values.items():
            if isinstance(value, np.ndarray) and len(finite := value[np.isfinite(value)]):
                counts, edges = np.histogram(finite.astype(np.float64), _BINS)
                value = {"values": (edges[:-1] + edges[1:]) / 2, "counts": counts}
            if isinstance(value, Mapping):
                summary.value.add(tag=tag, histo=_histogram(**value))
            elif isinstance(value, int | float):
                summary.value.add(tag=tag, simple_value=value)
        self._writer.add_event(
            Event(wall_time=time.time(), step=values["env_steps"], summary=summary)
        )
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


def _histogram(values: Any, counts: Any) -> Any:
    """Return TensorBoard's histogram of sorted values and their counts.

    Each bucket ends halfway to the next value.
    """
    values = np.asarray(values)
    return HistogramProto(
        min=values[0],
        max=values[-1],
        num=np.sum(counts),
        sum=values @ counts,
        sum_squares=values**2 @ counts,
        bucket_limit=np.append((values[:-1] + values[1:]) / 2, values[-1]),
        bucket=counts,
    )
