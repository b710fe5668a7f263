"""A torch release that moves a private name fails the test of that name."""

import ast
import pkgutil

import pytest
import torch
from torch import nn

from memkit.compat import autograd, dispatcher, modules, operators, patches, tensors
from tests.conftest import ROOT


def names_in(file):
    """Whatever is imported from torch, or reached from it by dots."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Attribute):
            yield ast.unparse(node)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


FILES = [*ROOT.glob("*/compat/*.py")]
USED = {name for file in FILES if file.name != "test_names.py" for name in names_in(file)}
PRIVATE = {n for n in USED if n.startswith("torch.") and "._" in n and "(" not in n}
SINCE_2_10 = {"torch._C._accelerator_setAllocatorSettings", "torch._C._cuda_setMemoryMetadata"}


@pytest.mark.parametrize("name", sorted(PRIVATE))
def test_it_is_still_there(name):
    pytest.importorskip(name.partition(".")[0])
    if "_cuda_" in name and torch.version.cuda is None:
        pytest.skip("needs torch's CUDA build")
    if name in SINCE_2_10 and torch.__version__ < "2.10":
        pytest.skip("compat/allocator.py does without it")
    assert pkgutil.resolve_name(name) is not None


OPERATORS = [value for name, value in vars(operators).items() if name.isupper()]


@pytest.mark.parametrize("name", tensors.nested_leaves(OPERATORS))
def test_the_operator_is_still_there(name):
    assert hasattr(torch.ops.aten, name)


def test_the_search_finds_names():
    assert {"torch._C._cuda_memoryStats", "torch._C._dynamo.eval_frame"} <= PRIVATE


def test_module_parameters_buffers_and_modules():
    model = nn.Sequential(nn.BatchNorm1d(2, affine=False))
    assert modules.own_children(model) == {"0": model[0]} and modules.is_constructed(model)
    assert modules.own_parameters(model[0]) == {"weight": None, "bias": None}
    assert modules.own_buffers(model[0])["running_mean"] is model[0].running_mean


def test_module_apply():
    layer, seen = nn.Linear(1, 1), []
    modules.override_conversion(layer, lambda conversion, recurse=True: seen.append(conversion))
    layer.half()
    assert layer.weight.dtype == torch.float32 and len(seen) == 1
    modules.restore_conversion(layer)
    modules.convert_tensors(layer, seen[0])
    assert layer.weight.dtype == torch.float16


def test_conv_forward_and_reversed_padding_repeated_twice():
    assert modules.explicit_padding(nn.Conv2d(1, 1, 3, padding=(1, 2))) == [2, 2, 1, 1]
    assert all(hasattr(nn.Conv2d, name) for name in modules.computing_methods(nn.Conv2d))


def test_tensor_version_storage_cdata_and_sparse_indices():
    x = torch.eye(2)
    assert [autograd.in_place_changes(t) for t in (x.clone(), x.clone().add_(1))] == [0, 1]
    whole, part, other = (t.untyped_storage() for t in (x, x[1], x.clone()))
    identities = [*map(tensors.storage_identity, (whole, part, other))]
    assert identities[0] == identities[1] != identities[2]
    assert [part.tolist() for part in tensors.coo_parts(x.to_sparse())] == [[[0, 1]] * 2, [1, 1]]


def test_operator_schema():
    assert dispatcher.schema_of(torch.ops.aten.add.Tensor).overload_name == "Tensor"


def test_optimizer_step_wrapper():
    inner = torch.optim.SGD([torch.ones(1)])
    assert inner.step(lambda: inner.step(autograd.nested_optimizer_steps)) == 2


def test_a_patch_stands_in_front_until_it_is_closed():
    save = torch.save
    with patches.TORCH_SAVE.apply(lambda original, value: (original, value)):
        assert torch.save(7) == torch.serialization.save(7) == (save, 7)
    assert torch.save is torch.serialization.save is save
