"""Cases of the models of diffusers, timm and transformers that take no text alone."""

import json

import pytest

import memkit
from memkit.models.denoisers import DENOISERS
from memkit.report.summary import render_matrix
from tests.conftest import ok

pytestmark = pytest.mark.usefixtures("null")
HEADS = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 2}
UNET = {"block_out_channels": [32, 32, 64, 64], "sample_size": 16, "layers_per_block": 1}
ROPE = {**HEADS, "axes_dims_rope": [4, 6, 6], "joint_attention_dim": 32}
SMALL = {
    "UNet2DModel": UNET,
    "UNet2DConditionModel": {
        **UNET,
        "cross_attention_dim": 32,
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 8,
        "projection_class_embeddings_input_dim": 80,
    },
    "DiTTransformer2DModel": {**HEADS, "sample_size": 16},
    "PixArtTransformer2DModel": {
        **HEADS,
        "sample_size": 16,
        "cross_attention_dim": 32,
        "caption_channels": 32,
    },
    "SanaTransformer2DModel": {
        **HEADS,
        "num_cross_attention_heads": 2,
        "cross_attention_head_dim": 16,
        "cross_attention_dim": 32,
        "sample_size": 4,
    },
    "SD3Transformer2DModel": {**HEADS, "sample_size": 16, "caption_projection_dim": 32},
    "FluxTransformer2DModel": {**ROPE, "num_single_layers": 2, "guidance_embeds": True},
    "QwenImageTransformer2DModel": ROPE,
}


def saved(folder, config, name="config.json"):
    folder.mkdir(exist_ok=True)
    (folder / name).write_text(json.dumps(config))
    return str(folder)


def measured(model, **fields):
    return memkit.measure(memkit.Case(model, "sgd", **fields), gpu="l4", warmup=1, steps=1)


def is_trained_whole(result):
    """Its weights are on the card, in float32."""
    built = result.built
    return result.breakdown["parameters"] == 4 * (built.parameters + built.frozen_parameters)


@pytest.mark.parametrize("name", DENOISERS)
def test_each_denoiser_trains_at_a_resolution(name, tmp_path):
    pytest.importorskip("diffusers")
    model = saved(tmp_path, {"_class_name": name, **SMALL[name]})
    result = ok(measured(model, resolution=128, batch=2))
    assert (result.built.name, result.built.sample) == (name, "128x128 pixels")
    assert is_trained_whole(result) and result.observed.attention


def test_a_pipeline_has_its_frozen_models_and_what_is_unknown_is_refused(tmp_path):
    pytest.importorskip("diffusers")
    parts = {
        "unet": (
            "diffusers",
            "UNet2DConditionModel",
            {"sample_size": 64, "cross_attention_dim": 768},
        ),
        "vae": ("diffusers", "AutoencoderKL", {}),
        "text_encoder": ("transformers", "CLIPTextModel", {"num_hidden_layers": 1}),
    }
    for part, (_, kind, config) in parts.items():
        saved(tmp_path / part, {"_class_name": kind, **config})
    index = {"_class_name": "StableDiffusionPipeline", **{k: v[:2] for k, v in parts.items()}}
    result = ok(measured(saved(tmp_path, index, "model_index.json"), resolution=32))
    assert (result.built.parameters, result.built.frozen) == (859_520_964, ("vae", "text_encoder"))
    assert is_trained_whole(result)
    refused = measured(str(tmp_path / "vae"))
    assert refused.status == "unsupported" and "`memkit run`" in refused.message


def test_timm_takes_a_name_and_a_resolution():
    pytest.importorskip("timm")
    small, large = (ok(measured("timm/vit_small_patch16_224", resolution=n)) for n in (None, 448))
    assert (small.built.parameters, small.built.sample) == (22_050_664, "224x224 pixels")
    assert large.built.parameters - small.built.parameters == 3 * 14 * 14 * 384
    assert "no model 'resnet'" in measured("timm:resnet").message


def test_whisper_is_built_whole(tmp_path):
    pytest.importorskip("transformers")
    result = ok(measured(saved(tmp_path, {"model_type": "whisper"})))  # its defaults are tiny's
    assert (result.built.parameters, result.case.seq) == (37_760_640, 448)
    assert is_trained_whole(result)
    table = render_matrix([result])
    assert "batch 1 of 3000 frames of audio and 448 tokens" in table
    assert "built: WhisperForConditionalGeneration, 37,760,640 parameters" in table
    assert "has no resolution" in measured(str(tmp_path), resolution=224).message
