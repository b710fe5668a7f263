"""diffusers."""

from functools import partial
from typing import Any

from memkit.compat.patching import Call, Patch
from memkit.integrations import (
    Library,
    Loading,
    Process,
)
from memkit.integrations.pretrained import PURPOSE, Layout, load_model

LOAD_MODEL = Patch(PURPOSE, "diffusers.models.modeling_utils.ModelMixin.from_pretrained")
LOAD_PIPELINE = Patch(
    "does without weights",
    "diffusers.pipelines.pipeline_utils.DiffusionPipeline.from_pretrained",
    is_required=False,
)
_LAYOUT = Layout(
    "diffusion_pytorch_model",
    lambda kind, folder, _: dict(kind.from_config(kind.load_config(folder)).state_dict()),
    lambda model, name: model.register_to_config(_name_or_path=name),
)


def _install(process: Process) -> None:
    def load_pipeline(load: Call, *args: Any, **kwargs: Any) -> Any:
        with process.loading_a(Loading.PIPELINE):
            return load(*args, **kwargs)

    LOAD_MODEL.apply_on_import(partial(load_model, process, _LAYOUT))
    LOAD_PIPELINE.apply_on_import(load_pipeline)


LIBRARY = Library(
    name="diffusers",
    tested="0.43",
    patches=(LOAD_MODEL, LOAD_PIPELINE),
    install=_install,
    only_glances=True,
    checkpointing={"enable_gradient_checkpointing": "gradient_checkpointing"},
)
