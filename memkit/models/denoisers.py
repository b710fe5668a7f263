"""The inputs of diffusers' denoisers, as its examples make them from latents and a prompt."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

_CLIP_TOKENS = 77


class Sizes(NamedTuple):
    batch: int
    side: int  # of the latents
    device: torch.device
    dtype: torch.dtype

    def floats(self, *shape: int) -> Tensor:
        return torch.randn(self.batch, *shape, device=self.device, dtype=self.dtype)

    def latents(self, channels: int) -> Tensor:
        return self.floats(channels, self.side, self.side)

    def whole_numbers(self, below: int) -> Tensor:
        return torch.randint(below, (self.batch,), device=self.device)


def _unet(config: Any, sizes: Sizes, _: int) -> dict[str, Any]:
    inputs = {"sample": sizes.latents(config.in_channels), "timestep": sizes.whole_numbers(1000)}
    if classes := config.get("num_class_embeds"):
        inputs["class_labels"] = sizes.whole_numbers(classes)
    return inputs


def _conditional_unet(config: Any, sizes: Sizes, tokens: int) -> dict[str, Any]:
    width = config.encoder_hid_dim or config.cross_attention_dim
    inputs = _unet(config, sizes, tokens) | {"encoder_hidden_states": sizes.floats(tokens, width)}
    if config.addition_embed_type == "text_time":  # SDXL: six numbers for the crop, and the prompt
        pooled = config.projection_class_embeddings_input_dim - 6 * config.addition_time_embed_dim
        inputs["added_cond_kwargs"] = {
            "text_embeds": sizes.floats(pooled),
            "time_ids": sizes.floats(6),
        }
    return inputs


def _dit(config: Any, sizes: Sizes, _: int) -> dict[str, Any]:
    return {
        "hidden_states": sizes.latents(config.in_channels),
        "timestep": sizes.whole_numbers(1000),
        "class_labels": sizes.whole_numbers(config.num_embeds_ada_norm),
    }


def _with_captions(config: Any, sizes: Sizes, tokens: int) -> dict[str, Any]:
    return {
        "hidden_states": sizes.latents(config.in_channels),
        "timestep": sizes.whole_numbers(1000),
        "encoder_hidden_states": sizes.floats(tokens, config.caption_channels),
        "encoder_attention_mask": torch.ones_like(sizes.floats(tokens)),
    }


def _pixart(config: Any, sizes: Sizes, tokens: int) -> dict[str, Any]:
    frame = {"resolution": sizes.floats(2), "aspect_ratio": sizes.floats(1)}
    return _with_captions(config, sizes, tokens) | {"added_cond_kwargs": frame}


def _stable_diffusion_3(config: Any, sizes: Sizes, tokens: int) -> dict[str, Any]:
    return {
        "hidden_states": sizes.latents(config.in_channels),
        "timestep": sizes.whole_numbers(1000),
        "encoder_hidden_states": sizes.floats(_CLIP_TOKENS + tokens, config.joint_attention_dim),
        "pooled_projections": sizes.floats(config.pooled_projection_dim),
    }


def _in_patches(config: Any, sizes: Sizes, tokens: int) -> dict[str, Any]:
    """Two by two latents make a token."""
    return {
        "hidden_states": sizes.floats((sizes.side // 2) ** 2, config.in_channels),
        "timestep": sizes.floats(),
        "encoder_hidden_states": sizes.floats(tokens, config.joint_attention_dim),
    }


def _flux(config: Any, sizes: Sizes, tokens: int) -> dict[str, Any]:
    inputs = _in_patches(config, sizes, tokens)
    patches = inputs["hidden_states"]
    return inputs | {
        "pooled_projections": sizes.floats(config.pooled_projection_dim),
        "img_ids": patches.new_zeros(patches.shape[1], 3),
        "txt_ids": patches.new_zeros(tokens, 3),
        "guidance": sizes.floats() if config.guidance_embeds else None,
    }


def _qwen_image(config: Any, sizes: Sizes, tokens: int) -> dict[str, Any]:
    grid = [(1, sizes.side // 2, sizes.side // 2)]
    return _in_patches(config, sizes, tokens) | {"img_shapes": [grid] * sizes.batch}


class Denoiser(NamedTuple):
    inputs: Callable[[Any, Sizes, int], dict[str, Any]]  # the noisy latents come first
    tokens: int = 0  # of a prompt, as the library's example pads it
    shrinks_by: int = 8  # what its usual autoencoder does to a side
    side: int | None = None  # of the latents, if its config has no sample_size


DENOISERS = {
    "UNet2DModel": Denoiser(_unet, shrinks_by=1),
    "UNet2DConditionModel": Denoiser(_conditional_unet, _CLIP_TOKENS),
    "DiTTransformer2DModel": Denoiser(_dit),
    "PixArtTransformer2DModel": Denoiser(_pixart, 300),
    "SanaTransformer2DModel": Denoiser(_with_captions, 300, shrinks_by=32),
    "SD3Transformer2DModel": Denoiser(_stable_diffusion_3, 77),
    "FluxTransformer2DModel": Denoiser(_flux, 512, side=128),
    "QwenImageTransformer2DModel": Denoiser(_qwen_image, 512, side=128),
}
