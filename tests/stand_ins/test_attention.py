"""torch has a copy of flash-attn 2's host code, so its own operator checks the stand-in's sizes."""

import pytest
import torch

from memkit.stand_ins import padding

MIB = 2**20
# Batch, tokens, heads, heads of keys, width.
SHAPES = [(2, 2000, 16, 16, 128), (2, 2000, 16, 4, 96), (1, 1000, 2, 2, 64), (4, 512, 8, 1, 256)]


def bytes_of(attend, *inputs):
    """What forward leaves, and the peaks of forward and of backward."""
    gradient = torch.empty_like(inputs[0] if len(inputs) == 3 else inputs[0].select(-3, 0))
    torch.cuda.reset_peak_memory_stats()

    def asked(name):
        return torch.cuda.memory_stats()[f"requested_bytes.all.{name}"]

    before, output = asked("current"), attend(*inputs)
    figures = [asked("current") - before, asked("peak") - before]
    output.backward(gradient)
    figures.append(asked("peak") - before)
    for each in inputs:
        each.grad = None
    return figures


def tensors(*shapes):
    return [torch.empty(s, dtype=torch.bfloat16, device="cuda", requires_grad=True) for s in shapes]


def beside_torchs(_):
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.attention.varlen import varlen_attn

    from memkit.stand_ins import flash_attn_2

    def torchs(*inputs):
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            by_heads = (each.transpose(1, 2) for each in inputs)
            attend = torch.nn.functional.scaled_dot_product_attention
            return attend(*by_heads, enable_gqa=True).transpose(1, 2)

    pairs = []
    for batch, tokens, heads, groups, width in SHAPES:
        inputs = tensors(*((batch, tokens, count, width) for count in (heads, groups, groups)))
        pairs.append((bytes_of(flash_attn_2.flash_attn_func, *inputs), bytes_of(torchs, *inputs)))
    starts = torch.tensor([0, 1000, 4096], dtype=torch.int32, device="cuda")
    inputs, lengths = tensors(*[(4096, 32, 128)] * 3), (starts, starts, 3096, 3096)
    ours = bytes_of(lambda *qkv: flash_attn_2.flash_attn_varlen_func(*qkv, *lengths), *inputs)
    theirs = bytes_of(lambda *qkv: varlen_attn(*qkv, *lengths), *inputs)
    theirs[2] -= 32 * 4096 * 4  # torch's wrapper also makes a gradient for the sums that it keeps
    return [*pairs, (ours, theirs)]


def test_version_2_takes_what_torchs_copy_of_it_takes(on_null):
    for ours, torchs in on_null(beside_torchs, "a100-80gb"):
        assert ours == pytest.approx(torchs, abs=32)  # the seeds of dropout differ


def of_the_others(_):
    from memkit.stand_ins import flash_attn_2, flash_attn_3, xformers

    grouped = tensors((1, 4096, 32, 128), (1, 4096, 8, 128), (1, 4096, 8, 128))
    alike = tensors(*[(1, 4096, 32, 128)] * 3)

    def of_xformers(*inputs):
        return xformers.memory_efficient_attention(*inputs, xformers.LowerTriangularMask())

    return {
        "3": bytes_of(lambda *qkv: flash_attn_3.flash_attn_func(*qkv, causal=True), *grouped),
        "packed": bytes_of(flash_attn_2.flash_attn_qkvpacked_func, *tensors((1, 4096, 3, 32, 128))),
        "xformers": bytes_of(of_xformers, *alike),
    }


def test_the_others_take_what_their_sources_say(on_null):
    found = {k: [size / MIB for size in v] for k, v in on_null(of_the_others, "h100").items()}
    kept, sums = 32 + 0.5, 0.5  # the output and a float for each row; backward's for each row
    # The gradients, the queries' in float32, and under version 3 the grouped keys' and values'.
    expected = {
        "3": kept + (32 + 8 + 8) + 2 * sums + 64 + (16 + 16),
        "packed": kept + 96 + sums + 64,
        "xformers": kept + 96 + 2 * sums + 64,
    }
    for name, backward in expected.items():
        assert found[name] == pytest.approx([kept, kept, backward], abs=0.01), name


def test_padding_is_taken_out_and_put_back():
    states = torch.randn(2, 4, 3, 2, requires_grad=True)
    mask = torch.tensor([[1, 1, 1, 0], [1, 0, 0, 0]])
    tokens, indices, starts, longest, used = padding.unpad_input(states, mask)
    assert (starts.tolist(), longest, used.tolist()) == ([0, 3, 4], 3, [3, 1])
    restored, weights = padding.pad_input(tokens, indices, 2, 4), mask[..., None, None]
    assert torch.equal(restored, states * weights)
    restored.sum().backward()
    assert torch.equal(states.grad, weights.expand_as(states).float())
    lengths = torch.tensor([[2, 1, 0, 0], [4, 0, 0, 0]])
    _, indices, starts, longest = padding.unpad_input_for_concatenated_sequences(states, lengths)
    assert (indices.tolist(), starts.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 2, 3, 7], 4)
