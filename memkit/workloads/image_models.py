"""The models of timm and diffusers, from their configs. No weights are fetched."""

import importlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from memkit.catalog.hub_configs import read_config
from memkit.catalog.models import HUB_PREFIX
from memkit.common.errors import UnsupportedError, missing_package
from memkit.models.denoisers import DENOISERS, Sizes
from memkit.records.case import DTYPES, Built, Case
from memkit.workloads.families import Loss
from memkit.workloads.users_models import UsersFamily

_OTHERWISE = "Put `memkit run` in front of its training command, or write a function that builds it"


class TimmFamily(UsersFamily):
    """A classifier, trained with cross-entropy as by timm's train.py."""

    def _make(self, case: Case) -> tuple[nn.Module, Callable[..., Any]]:
        with missing_package("timm", needed_by="a model of timm"):
            import timm
        config = read_config(case.model.removeprefix(HUB_PREFIX))
        name, options = config["architecture"], dict(config.get("model_args") or {})
        if not timm.is_model(name):
            raise UnsupportedError(
                f"timm {timm.__version__} has no model {name!r}; see `timm.list_models()`"
            )
        options |= {key: config[key] for key in ("num_classes",) if key in config}
        settings = timm.models.get_pretrained_cfg(name).to_dict() | config.get("pretrained_cfg", {})
        channels, *sides = settings["input_size"]
        sides = [case.resolution] * 2 if case.resolution else sides
        if settings.get("fixed_input_size"):  # it has an embedding for each position
            options["img_size"] = tuple(sides)
        self.sample = "{}x{} pixels".format(*sides)

        def loss(model: nn.Module, batch: int, _: int, device: torch.device) -> Tensor:
            logits = model(torch.randn(batch, channels, *sides, device=device))
            labels = torch.randint(logits.shape[-1], (batch,), device=device)
            return functional.cross_entropy(logits, labels)

        return timm.create_model(name, **options), loss

    def _build(self, case: Case) -> None:
        super()._build(case)
        self.head = [self.model.get_classifier()]


class DiffusionFamily(UsersFamily):
    """Only the denoiser is trained, on the squared error of its prediction.

    Named alone, it gets latents and a prompt's embeddings, as from a cache. In a pipeline, the
    frozen autoencoder and text encoders are on the card too, and run in each step.
    """

    def _make(self, case: Case) -> tuple[nn.Module, Callable[..., Any]]:
        with missing_package("diffusers", needed_by="a model of diffusers"):
            import diffusers
        source = case.model.removeprefix(HUB_PREFIX)
        config, self._frozen = read_config(source), dict[str, Any]()
        if "Pipeline" in str(config["_class_name"]):
            config = self._take_apart(source, config, DTYPES[case.dtype].autocast)
        if (name := config["_class_name"]) not in DENOISERS or not hasattr(diffusers, name):
            raise UnsupportedError(
                f"memkit has no training step for a {name}, only for {', '.join(DENOISERS)}. "
                f"{_OTHERWISE}"
            )
        with self.computing():
            model = getattr(diffusers, name).from_config(config)
        self._config, self._kind = model.config, DENOISERS[name]
        self._choose_resolution(case)
        return model, self._loss_of

    def _take_apart(self, source: str, index: dict[str, Any], autocast: str | None) -> Any:
        """Builds the frozen models, and gives the config of the denoiser."""
        parts = {name: part for name, part in index.items() if isinstance(part, list) and part[0]}
        denoisers = [name for name in parts if name.startswith(("unet", "transformer", "prior"))]
        others = [name for name in parts if name.startswith(("controlnet", "image_encoder", "vq"))]
        if len(denoisers) != 1 or others:
            raise UnsupportedError(
                f"memkit cannot tell how the parts of {source} are trained; name its denoiser's "
                f"folder. Or: {_OTHERWISE}"
            )
        dtype = getattr(torch, autocast) if autocast else self.dtype  # as the examples cast them
        for name in (name for name in parts if name.startswith(("vae", "text_encoder"))):
            self._frozen[name] = _frozen_model(source, name, *parts[name]).to(dtype)
        return {"_class_name": parts[denoisers[0]][1]} | read_config(source, denoisers[0])

    def _choose_resolution(self, case: Case) -> None:
        shrinks_by = self._kind.shrinks_by
        if vae := self._frozen.get("vae"):
            levels = vae.config.get("block_out_channels")
            shrinks_by = 2 ** (len(levels) - 1) if levels else shrinks_by
        side: Any = self._config.get("sample_size") or self._kind.side
        if not (case.resolution or isinstance(side, int)):
            raise UnsupportedError(f"{case.model} does not state its size; add --resolution 512")
        self._resolution = case.resolution or side * shrinks_by
        if self._resolution % (2 * shrinks_by):
            raise UnsupportedError(f"the resolution must be a multiple of {2 * shrinks_by}")
        self._side = self._resolution // shrinks_by
        self.sample = f"{self._resolution}x{self._resolution} pixels"

    def describe(self) -> Built:
        count = sum(p.numel() for model in self._frozen.values() for p in model.parameters())
        return replace(super().describe(), frozen=tuple(self._frozen), frozen_parameters=count)

    def without_lora(self) -> list[nn.Module]:
        """The examples adapt attention alone."""
        layers = self.model.named_modules()
        return [m for name, m in layers if isinstance(m, nn.Linear) and ".to_" not in name]

    def make_loss(self, model: nn.Module, device: torch.device) -> Loss:
        for frozen in self._frozen.values():
            frozen.to(device)
        return super().make_loss(model, device)

    def _loss_of(self, model: nn.Module, batch: int, _: int, device: torch.device) -> Tensor:
        with torch.no_grad():
            for name, frozen in self._frozen.items():
                self._encode(name, frozen, batch, device)
        sizes = Sizes(batch, self._side, device, self.dtype)
        inputs = self._kind.inputs(self._config, sizes, self._kind.tokens)
        prediction = model(**inputs, return_dict=False)[0]
        return functional.mse_loss(prediction.float(), torch.randn_like(prediction).float())

    def _encode(self, name: str, frozen: Any, batch: int, device: torch.device) -> None:
        if name == "vae":
            frames = [1] if hasattr(frozen, "temperal_downsample") else []  # one that is for video
            shape = batch, 3, *frames, self._resolution, self._resolution
            frozen.encode(torch.randn(shape, device=device, dtype=frozen.dtype))
        else:
            text = frozen.config.get_text_config()
            tokens = min(self._kind.tokens, getattr(text, "max_position_embeddings", 2**20))
            frozen(input_ids=torch.randint(text.vocab_size, (batch, tokens), device=device))


def _frozen_model(source: str, part: str, library: str, name: str) -> Any:
    kind: Any = None
    if library in ("diffusers", "transformers"):
        with missing_package(library, needed_by=f"the {part} of {source}"):
            kind = getattr(importlib.import_module(library), name, None)
    if kind is None:
        raise UnsupportedError(
            f"the {part} of {source} is a {name}, which is not installed. {_OTHERWISE}"
        )
    config = read_config(source, part)
    is_of_diffusers = library == "diffusers"
    model = (
        kind.from_config(config) if is_of_diffusers else kind(kind.config_class.from_dict(config))
    )
    return model.eval().requires_grad_(False)
