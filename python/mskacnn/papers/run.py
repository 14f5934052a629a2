"""The `reproduce` workflow: plan the experiments, run the trials without a stored result, and write the report."""

import base64
import io
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import numpy as np

from mskacnn.errors import UsageError, require_extra
from mskacnn.papers import extra_experiments, image_paper, mskacnn_paper
from mskacnn.papers.datasets import load_corpus, simulate_corpus
from mskacnn.papers.layout import Cell, Figure, Section, Table
from mskacnn.papers.store import TrialStore, run_compiled, run_uncompiled, write_json
from mskacnn.papers.trials import CAPPED, FORMAT_VERSION, TITLES, Study, TrainingBudget
from mskacnn.reports import write_page
from mskacnn.scoring.metrics import compute_balanced_accuracy

type Summary = dict[str, Any]

EXPERIMENTS = {
    "mskacnn": mskacnn_paper.build_section,
    "vibration-images": image_paper.build_section,
    "beyond": extra_experiments.build_section,
}


def reproduce_papers(
    data_directory: Path | None,
    output: Path,
    *,
    experiments: Collection[str] = tuple(EXPERIMENTS),
    methods: Collection[str] = tuple(TITLES),
    repeats: int = 3,
    budget: TrainingBudget = CAPPED,
) -> tuple[list[Summary], list[str]]:
    """Run the `experiments` for `methods`, write the report into `output`, and return its tables and caveats.

    Without `data_directory` the data is simulated, which only a smoke test allows. Raise `UsageError` otherwise, or
    if no trial is selected.
    """
    if data_directory is None and not budget.is_smoke_test:
        raise UsageError("Give --data the directory of CWRU's files, or use --quick, which simulates them.")
    require_extra("train", "Reproducing the papers")
    study = Study(load_corpus(data_directory) if data_directory else simulate_corpus(), budget, repeats)
    sections = {name: build_section(study) for name, build_section in EXPERIMENTS.items()}
    planned = (trial for name in experiments for trial in sections[name].iter_trials())
    trials = [trial for trial in planned if trial.training.method in methods]
    if not trials:
        raise UsageError(f"{', '.join(experiments)} has no trial of {', '.join(methods)}. Remove --method.")
    store = TrialStore(output)
    metadata = {"effort": budget.name, "simulated": study.corpus.simulated, "caveats": _list_caveats(study)}
    run_jobs = run_uncompiled if budget.is_smoke_test else run_compiled
    try:
        run_jobs(store.list_jobs(trials))
    finally:  # an interrupted run reports what it has
        tables = write_report(output, list(sections.values()), store, metadata)
    return tables, _list_caveats(study)


def _list_caveats(study: Study) -> list[str]:
    budget, caveats = study.budget, []
    if study.corpus.simulated:
        caveats.append("All recordings are simulated, also those called CWRU's.")
    if budget.is_smoke_test:
        caveats.append("Quick mode: each network trained for two steps, so its figures mean nothing.")
    elif budget == CAPPED:
        caveats.append(
            f"Training stops after {budget.paper_epochs} epochs of the MSKACNN paper's recipe, or about "
            f"{budget.image_steps:,} steps of the image CNN. The option --uncapped lifts both limits."
        )
    return caveats


def write_report(
    directory: Path, sections: Sequence[Section], store: TrialStore, metadata: Mapping[str, Any]
) -> list[Summary]:
    """Write `results.json` and `report.html` from all stored results, of any run. Return the table summaries."""
    page_sections, tables = [], []
    for section in sections:
        if not any(map(store.read_result, section.iter_trials())):
            continue
        parts = [
            _summarise_table(part, store) if isinstance(part, Table) else _render_figure(part, store)
            for part in section.parts
        ]
        page_sections.append({"title": section.title, "note": section.note, "parts": list(filter(None, parts))})
        tables += [part for part in parts if part and "rows" in part]
    write_json(directory / "results.json", {"format_version": FORMAT_VERSION, **metadata, "tables": tables}, indent=1)
    template = Path(__file__).with_name("report.html")
    write_page(directory / "report.html", template, sections=page_sections, format_cell=format_cell, **metadata)
    return tables


def format_cell(cell: Summary | None) -> str:
    """Return the cell's mean in per cent, with the standard deviation over the repeats."""
    if cell is None:
        return "-"
    return f"{100 * cell['mean']:.1f}" + ("" if cell["spread"] is None else f" ± {100 * cell['spread']:.1f}")


def _read_accuracies(cell: Cell, store: TrialStore) -> dict[int, float]:
    """Return the balanced accuracy of each of the cell's trials that has a result, by seed."""
    results = {trial.training.seed: result for trial in cell if (result := store.read_result(trial))}
    return {seed: compute_balanced_accuracy(np.array(result["confusion"])) for seed, result in results.items()}


def _summarise_cell(by_seed: Mapping[int, float]) -> Summary:
    values = list(by_seed.values())
    spread = stdev(values) if len(values) > 1 else None
    return {"mean": fmean(values), "spread": spread, "seeds": list(by_seed), "balanced_accuracies": values}


def _summarise_row(table: Table, cells: Mapping[str, Cell], store: TrialStore) -> dict[str, Summary]:
    columns = {column: _read_accuracies(cell, store) for column, cell in cells.items()}
    if table.with_mean:
        complete_seeds = set.intersection(*map(set, columns.values()))
        columns["Mean"] = {seed: fmean(column[seed] for column in columns.values()) for seed in sorted(complete_seeds)}
    return {column: _summarise_cell(by_seed) for column, by_seed in columns.items() if by_seed}


def _summarise_table(table: Table, store: TrialStore) -> Summary | None:
    """Return the table's entry in `results.json`, or None if none of its trials has a result."""
    rows = {name: row for name, cells in table.rows.items() if (row := _summarise_row(table, cells, store))}
    if not rows:
        return None
    planned = [*next(iter(table.rows.values())), "Mean"]
    columns = [column for column in planned if any(column in row for row in rows.values())]
    return {
        "name": table.name,
        "title": table.title,
        "note": table.note,
        "columns": columns,
        "rows": rows,
        # If any column aggregates the others, it is the last.
        "repeats": {name: len([*row.values()][-1]["seeds"]) for name, row in rows.items()},
        "published": dict(table.published),
        "best": {column: _find_best_rows(rows, column) if table.ranked else [] for column in columns},
    }


def _find_best_rows(rows: Mapping[str, Mapping[str, Summary]], column: str) -> list[str]:
    """Return the rows with the highest mean in `column`, including ties at the displayed precision."""
    means = {name: round(100 * row[column]["mean"], 1) for name, row in rows.items() if column in row}
    return [name for name, mean in means.items() if mean == max(means.values()) and len(means) > 1]


def _render_figure(figure: Figure, store: TrialStore) -> Summary | None:
    """Return the figure as a base64 PNG with its captions, or None if none of its trials has a result."""
    stored = {title: list(filter(None, map(store.read_result, cell))) for title, cell in figure.panels.items()}
    panels = {title: results for title, results in stored.items() if results}
    if figure.panels and not panels:
        return None
    image = io.BytesIO()
    figure.draw(panels).savefig(image, format="png", dpi=110, bbox_inches="tight")
    return {"title": figure.title, "note": figure.note, "png_base64": base64.b64encode(image.getvalue()).decode()}
