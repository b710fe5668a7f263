"""What any torch.optim.Optimizer promises."""

import copy
import gc
import io
import weakref

import pytest
import torch
from torch import nn

from memkit import optim
from memkit.catalog.optimizers import OPTIMIZERS
from memkit.optim.registry import build_optimizer

KEYS = [key for key, recipe in OPTIMIZERS.items() if recipe.target.startswith("memkit.")]
FUSED = [key for key in KEYS if OPTIMIZERS[key].steps_in_backward]
UNFUSED = [key for key in KEYS if key not in FUSED]


def network(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 67), nn.Tanh(), nn.Linear(67, 3)).to(dtype)


def loss_of(model, step=0):
    generator = torch.Generator().manual_seed(step)
    x = torch.randn(32, 64, generator=generator).to(model[0].weight.dtype)
    return (model(x) - x[:, :3]).float().square().mean()


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, step).backward()
        optimizer.step()


def same(first, second):
    return all(map(torch.equal, first.parameters(), second.parameters()))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("key", KEYS)
def test_it_learns_and_a_checkpoint_continues_identically(key, dtype):
    model = network(dtype)
    optimizer, start = build_optimizer(key, model.parameters(), lr=1e-3), loss_of(model).item()
    train(model, optimizer, range(10))
    file = io.BytesIO()
    torch.save([model.state_dict(), optimizer.state_dict()], file)
    train(model, optimizer, range(10, 24))

    resumed = network(dtype)
    torch.manual_seed(99)
    second = build_optimizer(key, resumed.parameters(), lr=1e-3)
    weights, state = torch.load(io.BytesIO(file.getvalue()))
    resumed.load_state_dict(weights)
    second.load_state_dict(state)
    train(resumed, second, range(10, 24))
    assert same(model, resumed)
    assert loss_of(model).item() < 0.9 * start


@pytest.mark.parametrize("key", KEYS)
def test_a_closure_gives_the_same_step_and_its_loss(key):
    plain, closed = network(torch.bfloat16), network(torch.bfloat16)
    train(plain, build_optimizer(key, plain.parameters()), [0])
    expected = loss_of(closed).item()

    def closure():
        (loss := loss_of(closed)).backward()
        return loss

    assert build_optimizer(key, closed.parameters()).step(closure).item() == expected
    assert same(plain, closed) and not same(plain, network(torch.bfloat16))


@pytest.mark.parametrize("key", KEYS)
def test_each_group_has_its_own_rate_also_when_added_later(key):
    model, start = network(), network()
    optimizer = build_optimizer(key, model[0].parameters(), lr=1e-5)
    optimizer.add_param_group({"params": model[2].parameters(), "lr": 1e-3})
    train(model, optimizer, [0])
    slow, fast = ((model[i].weight - start[i].weight).abs().median() for i in (0, 2))
    assert 0 < 30 * slow < fast


@pytest.mark.slow
@pytest.mark.parametrize("key", FUSED)
def test_a_fused_optimizer_steps_in_backward_until_its_hooks_are_removed(key):
    model = network()
    optimizer = build_optimizer(key, model.parameters())
    loss_of(model).backward()
    assert not same(model, network()) and all(p.grad is None for p in model.parameters())

    optimizer.remove_hooks()
    before, alive = copy.deepcopy(model), weakref.ref(optimizer)
    del optimizer
    gc.collect()
    loss_of(model).backward()
    assert alive() is None and same(model, before) and model[0].weight.grad is not None


@pytest.mark.parametrize("key", [key for key in FUSED if key.endswith("-fused")])
def test_fused_and_unfused_give_the_same_weights(key):
    models = network(), network()
    for model, name in zip(models, (key, key.removesuffix("-fused")), strict=True):
        train(model, build_optimizer(name, model.parameters()), range(12))
    torch.testing.assert_close(*(list(model.parameters()) for model in models))


@pytest.mark.parametrize("key", UNFUSED)
def test_small_half_precision_gradients_add_up_where_clipping_and_zero_grad_see_them(key):
    weight = nn.Parameter(torch.zeros(4096, dtype=torch.bfloat16))
    optimizer = build_optimizer(key, [weight])
    for size in [1.0] + [2**-10] * 128:  # to nearest, each of the small ones is lost
        (weight * size).sum().backward()
    assert weight.grad.float().mean().item() == pytest.approx(1.125, abs=0.003)
    assert torch.autograd.grad(weight.sum(), weight)[0].eq(1).all() and weight.grad is not None
    optimizer.zero_grad()
    optimizer.step()
    assert not weight.any()


def test_without_stochastic_rounding_half_weights_are_still_written():
    model = network(torch.bfloat16)
    settings = {"lr": 1e-2, "relative_step": False, "scale_parameter": False}
    train(model, optim.Adafactor(model.parameters(), stochastic_rounding=False, **settings), [0])
    assert not same(model, network(torch.bfloat16))


def test_a_fused_optimizer_follows_the_groups_of_a_loaded_checkpoint():
    model = network()
    optimizer = optim.AdamConvRot(model.parameters(), fused=True)
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.param_groups[0]["lr"] = 0.0
    train(model, optimizer, [0])
    assert same(model, network())


def test_moments_of_another_width_restart_with_a_warning():
    model = network()
    train(model, wide := optim.AdamConvRot(model.parameters()), [0])
    narrow = optim.AdamConvRot(model.parameters(), qtype="convrotint4")
    with pytest.warns(UserWarning, match="restart"):
        narrow.load_state_dict(wide.state_dict())
    train(model, narrow, [1])
    assert narrow.state[model[0].weight]["step"] == 1 and narrow.state[model[0].bias]["step"] == 2


@pytest.mark.parametrize(
    ("kind", "settings", "hint"),
    [
        (optim.Adafactor, {"lr": 1e-3}, "relative_step"),
        (optim.Adafactor, {"lr": 1e-3, "relative_step": False, "warmup_init": True}, "warmup_init"),
        (optim.Automagic3, {"min_lr": 1.0, "max_lr": 0.1}, "above max_lr"),
        (optim.AutomagicExperiment, {"betas": (0.9, 0.999)}, "must be 0"),
        (optim.AdamConvRot, {"qtype": "int9"}, "convrot8"),
        (optim.AdamConvRot, {"lr": -1}, "negative"),
        (optim.AdamConvRot, {"betas": (1.0, 0.9)}, "below 1"),
    ],
)
def test_bad_settings_are_refused_by_the_constructor(kind, settings, hint):
    with pytest.raises(ValueError, match=hint):
        kind(network().parameters(), **settings)


def test_sparse_gradients_are_refused():
    table = nn.Embedding(4, 4, sparse=True)
    optimizer = optim.Adafactor(table.parameters())
    table(torch.tensor([1])).sum().backward()
    with pytest.raises(RuntimeError, match="sparse"):
        optimizer.step()
