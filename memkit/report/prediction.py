"""A Prediction as rows and as text."""

from dataclasses import asdict

from memkit.common.sizes import format_bytes
from memkit.common.words import printable
from memkit.records.prediction import Prediction
from memkit.report.terminal import render_table, wrap

COMPONENT_NAMES = {
    "model_bf16": "bf16 model",
    "fp32_parameters": "fp32 parameters",
    "fp32_gradients": "fp32 gradients",
    "optimizer_states": "optimizer states",
    "ddp_gradient_buffers": "DDP gradient buffers",
    "zero3_buffers": "ZeRO-3 buffers",
    "overhead": "overhead",
    "activations": "activations",
    "all_gather_buffers": "all-gather buffers",
}


def prediction_title(prediction: Prediction) -> str:
    stages = len(prediction.stages)
    stage = f", pipeline stage {prediction.stage + 1} of {stages}, the worst" if stages > 1 else ""
    return f"Predicted for one GPU ({prediction.formula} formula{stage})"


def prediction_rows(prediction: Prediction) -> list[list[str]]:
    sizes = {COMPONENT_NAMES[name]: size for name, size in asdict(prediction.components).items()}
    sizes |= {
        "total before optimizer states": prediction.before_optimizer_states,
        "total after optimizer states": prediction.after_optimizer_states,
        "peak": prediction.peak,
    }
    return [[name, format_bytes(size)] for name, size in sizes.items()]


def prediction_notes(prediction: Prediction) -> list[str]:
    method = "by formula, not measured: bf16 weights, with fp32 master weights, gradients and Adam"
    notes = [method, *prediction.notes]
    if prediction.components.all_gather_buffers:
        notes.append(
            "the peak has the larger of the activations and the all-gather buffers, which nanotron "
            "makes in the optimizer step; a trainer that gathers in place needs none"
        )
    return notes


def render_prediction(prediction: Prediction) -> str:
    table = render_table(
        prediction_title(prediction), ["component", "bytes"], prediction_rows(prediction)
    )
    notes = [wrap(f"note: {printable(note)}") for note in prediction_notes(prediction)]
    return "\n".join([table, "", *notes])
