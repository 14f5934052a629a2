"""The report's sections, tables and figures, each with the trials that fill it, and the plots of the figures."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np

from mskacnn.papers.measurement import TrialResult
from mskacnn.papers.trials import Trial
from mskacnn.training import Example

type Cell = Sequence[Trial]  # one trial per repeat
type Panels = Mapping[str, Sequence[TrialResult]]  # by panel title
_PLOTS_PER_ROW = 4


@dataclass(frozen=True)
class Table:
    name: str
    title: str
    note: str
    rows: Mapping[str, Mapping[str, Cell]]  # by row and column
    published: Mapping[str, str] = field(default_factory=dict)  # the paper's accuracy, by row
    with_mean: bool = False  # add a column with each repeat's mean over the columns
    ranked: bool = True  # the rows are competing methods, so mark the best in each column

    def iter_trials(self) -> Iterator[Trial]:
        return (trial for cells in self.rows.values() for cell in cells.values() for trial in cell)


@dataclass(frozen=True)
class Figure:
    title: str
    note: str
    panels: Mapping[str, Cell]
    draw: Callable[[Panels], Any]  # returns a matplotlib figure

    def iter_trials(self) -> Iterator[Trial]:
        return chain.from_iterable(self.panels.values())


@dataclass(frozen=True)
class Section:
    title: str
    note: str
    parts: Sequence[Table | Figure]

    def iter_trials(self) -> Iterator[Trial]:
        return chain.from_iterable(part.iter_trials() for part in self.parts)


def _create_grid(plot_count: int, *, height_in: float = 3.0, **options: Any) -> tuple[Any, list[Any]]:
    """Return a matplotlib figure and a flat list of its axes."""
    from matplotlib.figure import Figure

    rows = math.ceil(plot_count / _PLOTS_PER_ROW)
    figure = Figure(figsize=(12, height_in * rows), layout="constrained")
    return figure, list(figure.subplots(rows, min(plot_count, _PLOTS_PER_ROW), squeeze=False, **options).flat)


def plot_confusions(panels: Panels) -> Any:
    figure, plots = _create_grid(len(panels), height_in=3.5, sharey=True)
    for plot, (title, results) in zip(plots, panels.items(), strict=True):
        counts, classes = np.sum([result["confusion"] for result in results], axis=0), results[0]["classes"]
        percent = 100 * counts / counts.sum(axis=1, keepdims=True)
        plot.imshow(percent, cmap="Blues", vmin=0, vmax=100)
        for (row, column), value in np.ndenumerate(percent):
            plot.text(column, row, f"{value:.0f}", ha="center", va="center", color="white" if value > 55 else "black")
        plot.set_xticks(range(len(classes)), classes, rotation=35, ha="right")
        plot.set_yticks(range(len(classes)), classes)
        plot.set(title=title, xlabel="predicted")
    plots[0].set_ylabel("true")
    return figure


def plot_learning_curves(panels: Panels) -> Any:
    figure, plots = _create_grid(2, height_in=3.5)
    for plot, quantity in zip(plots, ("accuracy", "loss"), strict=True):
        for index, (title, results) in enumerate(panels.items()):
            for result in results:
                values = [epoch[f"validation_{quantity}"] for epoch in result["epochs"]]
                (line,) = plot.plot(range(1, len(values) + 1), values, f".-C{index}", linewidth=1)
            line.set_label(title)
        plot.set(xlabel="epoch", ylabel=quantity)
        plot.xaxis.get_major_locator().set_params(integer=True)
    figure.legend(*plots[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    return figure


def plot_layer_embeddings(panels: Panels) -> Any:
    """Plot the t-SNE of each layer of the single trial in `panels`."""
    ((result,),) = panels.values()
    titles = ["input", *(f"layer {number}" for number in range(1, len(result["points"]) - 1)), "dense"]
    return _plot_scatters({title: (result, points) for title, points in zip(titles, result["points"], strict=True)})


def plot_method_embeddings(panels: Panels) -> Any:
    """Plot the t-SNE of the last hidden layer of each method in `panels`."""
    return _plot_scatters({title: (result, result["points"][-1]) for title, (result,) in panels.items()})


def _plot_scatters(embeddings: Mapping[str, tuple[TrialResult, Any]]) -> Any:
    figure, plots = _create_grid(len(embeddings), height_in=2.7)
    for plot, (title, (result, points)) in zip(plots, embeddings.items(), strict=False):
        labels = np.array(result["labels"])
        for label in np.unique(labels):
            plot.scatter(*np.array(points)[labels == label].T, s=10, color=f"C{label}", label=result["classes"][label])
        plot.set(title=title, xticks=[], yticks=[])
    figure.legend(*plots[0].get_legend_handles_labels(), loc="outside right center", frameon=False, markerscale=2)
    return figure


def plot_signal_and_image(example: Example, side: int) -> Any:
    figure, (signal_plot, image_plot) = _create_grid(2, width_ratios=(3, 1))
    window = example.samples[: side * side]
    scaled = np.interp(window, (window.min(), window.max()), (-1, 1))
    signal_plot.plot(1000 * np.arange(len(scaled)) / example.sample_rate_hz, scaled, linewidth=1)
    signal_plot.set(xlabel="time (ms)", ylabel="scaled vibration")
    figure.colorbar(image_plot.imshow(scaled.reshape(side, side), cmap="gray", vmin=-1, vmax=1))
    image_plot.set(xlabel="sample in its row", ylabel="row", xticks=range(0, side, 5), yticks=range(0, side, 5))
    return figure
