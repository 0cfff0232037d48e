"""A memory plan in words."""

from graphstore.edge.plan import Arena, Placed
from graphstore.errors import some_names
from graphstore.report.format import bytes_text

PLAN_TOTALS = ("runtime", "arena_bytes", "planned_bytes", "persistent_bytes", "unshared_bytes", "peak_activation_bytes")
_MAX_NAME_CHARACTERS = 48


def plan_sentences(plan: Arena) -> list[str]:
    size = f"{plan.arena_bytes:,} bytes" + (f" ({bytes_text(plan.arena_bytes)})" if plan.arena_bytes >= 1024 else "")
    peak = plan.at_peak
    if plan.runtime == "tflm":
        state = f"{plan.state_bytes:,} bytes of state and " if plan.state_bytes else ""
        total = (
            f"With its reference kernels, TensorFlow Lite Micro needs an arena of {size}: {plan.planned_bytes:,} "
            f"planned for activations and scratch, and {plan.persistent_bytes:,} persistent for "
            f"{state}its own structures."
        )
        better = "We find no better plan."
        if saving := plan.planned_bytes - plan.better_planned_bytes:
            better = f"A better plan, made offline and with no copy for a reshape, would save {bytes_text(saving)}."
    else:
        total = (
            f"The ideal arena takes {size}, against {bytes_text(plan.unshared_bytes)} with no reuse. It is a lower "
            "bound: a runtime also needs scratch, state and its own structures."
        )
        slack = plan.planned_bytes - sum(buffer.bytes for buffer in peak)
        better = f"A better plan would save at most {bytes_text(slack)}." if slack else "No plan can take less."
    peaks = [f"The peak holds {some_names(list(map(_described, peak)), shown=4)}."] if peak else []
    return [total, *peaks, better, *plan_caveats(plan)]


def plan_caveats(plan: Arena) -> list[str]:
    refusal = (
        [f"This is not the plan for --runtime tflm, because {plan.not_tflm_reason}."] if plan.not_tflm_reason else []
    )
    return refusal + plan.assumptions


def _described(buffer: Placed) -> str:
    # TFLite's converter joins the names of all that it fused, with semicolons.
    name = buffer.name.partition(";")[0]
    if len(name) > _MAX_NAME_CHARACTERS:
        name = "…" + name[1 - _MAX_NAME_CHARACTERS :]
    number = "" if buffer.tensor_id is None else f"tensor {buffer.tensor_id}, "
    return f"{name} ({number}{bytes_text(buffer.bytes)})"
