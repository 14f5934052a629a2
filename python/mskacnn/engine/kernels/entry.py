"""The entry points that Python calls, and their compilation to machine code that runs without numba."""

from typing import Annotated, Any, get_args, get_origin, get_type_hints

import llvmlite.binding as llvm
from numba import cfunc, types

from mskacnn.engine.kernels.checks import check_samples, compute_measures, find_highest_reason
from mskacnn.engine.kernels.intrinsics import COUNT, FLOATS, offset_pointer, sqrt32
from mskacnn.engine.kernels.network import run_front_end, run_network
from mskacnn.engine.machine_code import create_target_machine
from mskacnn.engine.stages import Floats, Stages, Task

_ARRAY = types.CPointer(FLOATS)  # the address of a NumPy array's data pointer: see `model.DATA_POINTER_OFFSET`


def run_task(table: Any, task: int, count: int, windows_array: Any, results_array: Any) -> None:
    """Run the `Task` on `count` windows with the `Stages` at `table`, and write one result row per window."""
    samples, results = windows_array[0], results_array[0]
    stages = table[0]
    front_end, checks = stages.front_end, stages.checks
    for window in range(count):
        raw = offset_pointer(samples, window * front_end.window_samples)
        raw_variance, variance = run_front_end(front_end, raw)
        if task == Task.MEASURE.value:
            compute_measures(front_end, checks, variance, offset_pointer(results, window * checks.measure_count))
            continue
        if task == Task.PREDICT.value:
            run_network(stages, raw_variance, offset_pointer(results, window * stages.class_count))
            continue

        # The checks run first, while the samples are still in the L1 cache.
        reason = check_samples(raw, front_end.window_samples, checks.clipped_count)
        if checks.limit_count:
            compute_measures(front_end, checks, variance, checks.measures)
        row = offset_pointer(results, window * (2 + stages.class_count))
        run_network(stages, raw_variance, offset_pointer(row, 2))
        row[0], row[1] = find_highest_reason(checks, reason, offset_pointer(row, 2)), sqrt32(raw_variance)


def check_raw(samples_array: Any, count: int, clipped_count: int) -> int:
    return check_samples(samples_array[0], count, clipped_count)


def _to_numba_type(annotation: Any) -> Any:
    """Return the numba type for a table of `stages`, or for the annotation of one of its fields."""
    if annotation is int:
        return COUNT
    if annotation == Floats:
        return FLOATS
    if get_origin(annotation) is Annotated:
        return types.CPointer(_to_numba_type(get_args(annotation)[1]))
    fields = get_type_hints(annotation, include_extras=True).values()
    return types.NamedTuple([_to_numba_type(field) for field in fields], annotation)


def compile_object() -> bytes:
    """Return an object file that exports `mskacnn_run_task` and `mskacnn_check_raw`."""
    signatures = {
        run_task: types.void(types.CPointer(_to_numba_type(Stages)), COUNT, COUNT, _ARRAY, _ARRAY),
        check_raw: COUNT(_ARRAY, COUNT, COUNT),
    }
    compiled = {function: cfunc(signature, error_model="numpy")(function) for function, signature in signatures.items()}
    return link_object(compiled)


def link_object(compiled: dict[Any, Any], *others: llvm.ModuleRef) -> bytes:
    """Link the `cfunc`s in `compiled`, keyed by Python function, into an object file that exports `mskacnn_<name>`.

    Raise `RuntimeError` if the code depends on this process, which only numba's private symbol names reveal.
    """
    module, *rest = (llvm.parse_assembly(function.inspect_llvm()) for function in compiled.values())
    for other in (*rest, *others):
        module.link_in(other)
    if any(value.name.startswith("numba.dynamic.globals") for value in module.global_variables):
        raise RuntimeError("A kernel refers to an object of this process, so its machine code could not be cached.")

    # With internal linkage, LLVM proves that no kernel raises, and drops the calls into Python that report exceptions.
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration:
            value.linkage = "internal"
    for function, callback in compiled.items():
        entry = module.get_function(callback.native_name)
        entry.name, entry.linkage = f"mskacnn_{function.__name__}", "external"
    machine = create_target_machine()
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1))
    passes.getModulePassManager().run(module, passes)
    imports = {value.name for value in module.functions if value.is_declaration and not value.name.startswith("llvm.")}
    if not imports <= {"exp", "log10", "sqrt"}:
        raise RuntimeError(f"Kernels may call only exp, log10 and sqrt of the C library, but call {sorted(imports)}.")
    return machine.emit_object(module)
