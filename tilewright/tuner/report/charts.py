"""The report's pictures, as SVG."""

import base64
import io
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from tilewright.target import host
from tilewright.tuner.ceilings import peak_flops, read_bandwidth
from tilewright.tuner.report.history import History

MAX_BARS = 14
MAX_DOTS = 2000
MAX_LABEL = 28
BEFORE, AFTER, LINE = "#a7b0ba", "#1f6fb2", "#444c55"
_STYLE = {
    "text.parse_math": False,  # a name may have dollar signs
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    address: str  # a data URL


def draw(history: History) -> list[Chart]:
    """Those charts for which there are figures."""
    plots: dict[str, Callable[[Axes, History], str]] = {}
    if history.timed:
        plots |= {"Latency against tuning time": _progress, "Time per kernel": _kernels}
    if any(task.summary.flops and task.summary.bytes for task, _, _ in history.timed):
        plots["Roofline"] = _roofline
    if history.predictions:
        plots["Predicted against measured"] = _predictions
    charts = []
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type, unused-ignore]
        for title, plot in plots.items():
            figure, text = Figure((5.6, 3.7), layout="constrained"), io.BytesIO()
            caption = plot(figure.subplots(), history)
            figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None})
            data = base64.b64encode(text.getvalue()).decode()
            charts.append(Chart(title, caption, f"data:image/svg+xml;base64,{data}"))
    return charts


def _progress(axes: Axes, history: History) -> str:
    start = sum(task.summary.calls * (task.first or 0) for task in history.tasks)
    left = list(accumulate((-saved for _, saved in history.gains), initial=start))
    times = [0, *(when for when, _ in history.gains), history.seconds]
    axes.step(times, np.array([*left, left[-1]]) * 1e3, where="post", color=AFTER)
    axes.set(xlabel="tuning time, s", ylabel="latency, ms", xlim=(0, None))
    return "The sum of each kernel's best time so far, measured alone."


def _kernels(axes: Axes, history: History) -> str:
    shown = history.timed[:MAX_BARS]
    rows = np.arange(len(shown))
    axes.barh(rows - 0.2, [x * 1e3 for _, x, _ in shown], 0.4, color=BEFORE, label="before")
    axes.barh(rows + 0.2, [x * 1e3 for _, _, x in shown], 0.4, color=AFTER, label="after")
    axes.set_yticks(rows, [_label(task.summary.name) for task, _, _ in shown])
    axes.set(xlabel="ms, all calls", ylim=(max(len(shown), 4) - 0.5, -0.5))
    axes.legend(loc="lower right")
    if len(shown) == len(history.tasks):
        return "The costliest first."
    return f"The costliest {len(shown)} of {len(history.tasks)}. The table has them all."


def _label(name: str) -> str:
    text = "".join(letter if letter.isprintable() else "?" for letter in name)
    return text if len(text) <= MAX_LABEL else f"{text[:18]}…{text[-9:]}"


def _roofline(axes: Axes, history: History) -> str:
    entries = [(t.summary, after) for t, _, after in history.timed]
    flops, size, seconds = np.array(
        [(x.flops * x.calls, x.bytes * x.calls, s) for x, s in entries if x.flops and x.bytes]
    ).T
    run, intensity = history.latest, flops / size
    if run.device == host().identity:
        peak, bandwidth = peak_flops(run.threads), read_bandwidth(run.threads, int(size.max()))
        roofs = "The roofs were measured on this machine just now."
    else:
        peak, bandwidth = (flops / seconds).max(), (size / seconds).max()
        roofs = "The device is another machine, so the roofs are the best that its kernels reached."
    ridge = peak / bandwidth
    span = np.array([min(intensity.min(), ridge) / 2, ridge, max(intensity.max(), ridge) * 2])
    label = f"{peak / 1e9:.0f} GFLOP/s, {bandwidth / 1e9:.0f} GB/s"
    axes.plot(span, np.minimum(span * bandwidth, peak) / 1e9, color=LINE, label=label)
    area = 12 + 200 * seconds / seconds.sum()
    axes.scatter(intensity, flops / seconds / 1e9, area, AFTER, alpha=0.6, linewidths=0)
    _logarithmic(axes, "operations for each byte", "GFLOP/s")
    axes.legend(loc="lower right")
    return (
        f"A dot is a kernel, and its area follows its time. {roofs} A kernel passes them if its"
        " variant saves operations, or its data fit a nearer cache than the largest kernel's."
    )


def _predictions(axes: Axes, history: History) -> str:
    pairs = np.array(history.predictions) * 1e3
    shown = pairs[:: -(-len(pairs) // MAX_DOTS)]
    ends = [pairs.min(), pairs.max()]
    axes.plot(ends, ends, color=LINE, linewidth=0.8)
    axes.scatter(shown[:, 0], shown[:, 1], 8, AFTER, alpha=0.4, linewidths=0)
    _logarithmic(axes, "predicted, ms", "measured, ms")
    error = np.expm1(np.median(np.abs(np.log(pairs[:, 0] / pairs[:, 1]))))
    return f"{len(pairs)} candidates, predicted before they ran. The median error is {error:.1%}."


def _logarithmic(axes: Axes, across: str, up: str) -> None:
    axes.set(xscale="log", yscale="log", xlabel=across, ylabel=up)
    for axis in (axes.xaxis, axes.yaxis):
        low, high = axis.get_view_interval()
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.3g}"))
        axis.set_minor_formatter(NullFormatter())
