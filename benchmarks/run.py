"""Measures mskacnn and its alternatives side by side, and prints one Markdown table.

Needs: pip install ".[train,benchmark]"
"""

import multiprocessing
import os
import platform
from importlib import import_module, metadata

import click
import llvmlite.binding as llvm

from harness import Row

GROUPS = ("predict", "scoring", "scale", "last_sample", "bridge", "training", "commands")
PACKAGES = ("numba", "numpy", "tensorflow", "onnxruntime", "openvino", "ai-edge-litert", "nptdms")


def format_row(row: Row) -> str:
    def format_quantity(value: float | None) -> str:
        return "" if value is None else f"{float(f'{value:.3g}'):,g} {row.unit}"

    ratio = "" if row.peer is None else f"{row.peer / row.ours:.2f}x"
    target = format_quantity(row.target) if row.peer is None or row.target is None else f"{row.target:g}x"
    cells = (
        row.description,
        row.peer_name,
        format_quantity(row.ours),
        format_quantity(row.peer),
        ratio,
        target + ("" if row.is_met else " **missed**"),
    )
    return f"| {' | '.join(cells)} |"


def describe_hardware() -> str:
    features = llvm.get_host_cpu_features()
    simd = next((name for name in ("avx512f", "avx2", "neon") if features.get(name)), "128-bit vectors")
    versions = ", ".join(f"{package} {metadata.version(package)}" for package in PACKAGES)
    return (
        f"{os.cpu_count()} cores of {llvm.get_host_cpu_name()} ({platform.machine()}, {simd}), {platform.system()}, "
        f"Python {platform.python_version()}, {versions}."
    )


def print_group(group: str, quick: bool) -> None:
    for row in import_module(group).run_benchmarks(quick):
        print(format_row(row), flush=True)


@click.command(help=__doc__)
@click.argument("groups", nargs=-1, type=click.Choice(GROUPS))
@click.option("--quick", is_flag=True, help="Fewer rounds and smaller inputs, for a rough figure.")
def main(groups: tuple[str, ...], quick: bool) -> None:
    print(describe_hardware(), end="\n\n")
    print("| what | against | ours | peer | ratio | target |\n|---|---|--:|--:|--:|--:|", flush=True)
    for group in groups or GROUPS:
        # Each group has its own process, since TensorFlow keeps the settings that it was first started with.
        process = multiprocessing.get_context("spawn").Process(target=print_group, args=(group, quick))
        process.start()
        process.join()
        if process.exitcode:
            raise click.ClickException(f"The group {group} failed.")


if __name__ == "__main__":
    main()
