"""Makes `save_pretrained` of a changed model write what `from_pretrained` can read, or refuse.

That builds the model as its class has it, and drops any tensor that it does not know.
"""

import inspect
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from memkit.techniques.encodings import decode, is_encoded, value_dtype
from memkit.techniques.experts import quant_state_of, stacks_of

State = dict[str, Tensor]
WAS_CONV1D = "was_conv1d"  # marks an nn.Linear whose weight a checkpoint has transposed
_OTHERWISE = (
    "Use torch.save(model.state_dict(), FILE), and load that into a model with the same techniques"
)


class Adapter(nn.Module):
    """A LoRA branch, which a checkpoint has as part of the weight."""

    def merged(self, weight: Tensor, a: Tensor, b: Tensor) -> Tensor:
        raise NotImplementedError


def keep_saveable(model: nn.Module) -> nn.Module:
    """Every technique that changes what a state dict holds ends with this."""
    for module in model.modules():
        if hasattr(type(module), "save_pretrained") and not _is_covered(module):
            vars(module)["save_pretrained"] = _SavePlain(module)
    if not vars(model).get("_guards_saving"):
        vars(model)["_guards_saving"] = True
        model.register_state_dict_pre_hook(_refuse_from_outside)
    return model


def _is_covered(module: nn.Module) -> bool:
    """peft's models save their own adapters, and nothing of the layers."""
    is_pefts = type(module).__module__.startswith("peft.")
    return is_pefts or isinstance(vars(module).get("save_pretrained"), _SavePlain)


class _SavePlain:
    """An object rather than a closure, so that a copy of the model saves its own weights."""

    def __init__(self, model: Any) -> None:
        self.model, self.replaced = model, vars(model).get("save_pretrained")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self.model
        save = self.replaced or type(model).save_pretrained.__get__(model)
        if not any(map(_is_changed, model.modules())):
            return save(*args, **kwargs)
        if objection := _why_not_plain(model):
            raise ValueError(f"save_pretrained would lose the training: {objection}. {_OTHERWISE}")
        call = inspect.signature(save).bind(*args, **kwargs)
        given = call.arguments.get("state_dict", kwargs.get("state_dict"))
        state = _plain_state(model, model.state_dict() if given is None else given)
        if "state_dict" in call.signature.parameters:
            call.arguments["state_dict"] = state
        elif given is not None:
            call = call.signature.bind(*args, **kwargs | {"state_dict": state})
        model.state_dict = lambda *_, **__: dict(state)  # diffusers takes none as an argument
        try:
            return save(*call.args, **call.kwargs)
        finally:
            del model.state_dict


def _refuse_from_outside(part: nn.Module, *_: object) -> None:
    """A module cannot reach the model that it is a part of, so only the stack shows this."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        whole = frame.f_locals.get("self") if frame.f_code.co_name == "save_pretrained" else None
        is_unaware = isinstance(whole, nn.Module) and not _is_covered(whole)
        if is_unaware and any(map(_is_changed, part.modules())):
            raise ValueError(
                f"save_pretrained would lose the training: a technique was applied to only a part "
                f"of this {type(whole).__name__}. Apply it to the whole, with ignore=[...] for the "
                f"rest. Or: {_OTHERWISE}"
            )


def _is_changed(module: nn.Module) -> bool:
    return _is_a_counter_layer(module) or bool(_changed_weights(module))


def _is_a_counter_layer(module: nn.Module) -> bool:
    return hasattr(type(module), "dense_weight")


def _changed_weights(module: Any) -> dict[str, dict[str, Adapter]]:
    """For each weight that a checkpoint has otherwise: its adapters, by their names."""
    if isinstance(module, nn.Linear):
        adapters = {n: m for n, m in module.named_children() if isinstance(m, Adapter)}
        is_changed = adapters or is_encoded(module.weight) or hasattr(module, WAS_CONV1D)
        return {"weight": adapters} if is_changed else {}
    found = {}
    for name in stacks_of(module).keys() & getattr(module, "parametrizations", {}).keys():
        parts = module.parametrizations[name].named_modules(prefix=f"parametrizations.{name}")
        adapters = {path: part for path, part in parts if isinstance(part, Adapter)}
        if adapters or quant_state_of(module, name) is not None:
            found[name] = adapters
    return found


def _why_not_plain(model: nn.Module) -> str | None:
    if any(map(_is_a_counter_layer, model.modules())):
        return "from_pretrained knows no counter layers"
    if getattr(model, "hf_quantizer", None) is not None:
        return "the model was loaded quantized, and its weights have no room for LoRA's update"
    if any(hasattr(parameter, "full_tensor") for parameter in model.parameters()):
        return "the model is sharded, and a rank cannot make whole weights of its shards"
    users = Counter(p for module in model.modules() for p in module.parameters(recurse=False))
    for name, layer in model.named_modules():
        if _changed_weights(layer).get("weight") and users[layer.weight] > 1:
            return f"{name} has LoRA and a tied weight (name it in apply_lora's `ignore`)"
    return None


@torch.no_grad()
def _plain_state(model: nn.Module, given: Mapping[str, Tensor]) -> State:
    """Each weight is decoded and merged where it is, and then goes to the host."""
    state = dict(given)
    for path, module in model.named_modules(remove_duplicate=False):
        for name, adapters in _changed_weights(module).items():
            _replace_weight(state, f"{path}." if path else "", module, name, adapters)
    return state


def _replace_weight(
    state: State, prefix: str, module: nn.Module, name: str, adapters: Mapping[str, Adapter]
) -> None:
    def take(key: str) -> Tensor:
        if prefix + key not in state:
            raise ValueError(
                f"the state dict lacks {prefix}{key}; pass all of model.state_dict(), or none"
            )
        return state.pop(prefix + key)

    stored = f"parametrizations.{name}.original"
    weight = take(stored if prefix + stored in state else name)
    if decoder := _decoder(module, name):
        weight = decoder()
        for scales in [key for key in state if key.startswith(f"{prefix}{name}.")]:
            del state[scales]
    for path, adapter in adapters.items():
        weight = adapter.merged(weight, take(f"{path}.a"), take(f"{path}.b"))
    weight = weight.t() if hasattr(module, WAS_CONV1D) else weight
    state[prefix + name] = weight.cpu().contiguous()


def _decoder(module: Any, name: str) -> Callable[[], Tensor] | None:
    """Codes are frozen, so the module's own stand for those of any state dict."""
    if quant_state_of(module, name) is not None:
        chain = module.parametrizations[name]
        return lambda: chain[0](chain.original)
    if isinstance(module, nn.Linear) and is_encoded(module.weight):
        return lambda: decode(module.weight, value_dtype(module.weight))
    return None
