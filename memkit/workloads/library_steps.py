"""Training steps that reach cuDNN, the compiler and CUDA's other libraries, for `memkit verify`.

Each needs torch alone. A file that `memkit verify` wrote holds their names, so a step that changes
needs a new name.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence

Step = Callable[[], None]


def _training(model: nn.Module, predict: Callable[[], Tensor]) -> Step:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

    def step() -> None:
        optimizer.zero_grad()
        predict().float().square().mean().backward()
        optimizer.step()

    return step


def _convolutions() -> nn.Module:
    """Strided, plain, depthwise, pointwise and transposed ones, as image models have them."""
    layers = (
        nn.Conv2d(3, 64, 7, stride=2, padding=3),
        nn.Conv2d(64, 128, 3, padding=1),
        nn.Conv2d(128, 128, 3, padding=1, groups=128),
        nn.Conv2d(128, 256, 1, stride=2),
        nn.ConvTranspose2d(256, 64, 4, stride=2, padding=1),
    )
    return nn.Sequential(
        *(nn.Sequential(layer, nn.BatchNorm2d(layer.out_channels), nn.ReLU()) for layer in layers)
    )


def conv2d(device: torch.device) -> Step:
    model, images = _convolutions().to(device), torch.randn(16, 3, 224, 224, device=device)
    return _training(model, lambda: model(images))


def conv2d_channels_last(device: torch.device) -> Step:
    model = _convolutions().to(device)  # torch takes the layout from the input
    images = torch.randn(16, 3, 224, 224, device=device).to(memory_format=torch.channels_last)
    return _training(model, torch.autocast(device.type, torch.float16)(lambda: model(images)))


def conv3d(device: torch.device) -> Step:
    """With no batch norm, so that the only workspaces are the convolutions'."""
    model = nn.Sequential(nn.Conv3d(32, 64, 3, padding=1), nn.ReLU(), nn.Conv3d(64, 64, 3))
    model, clips = model.to(device), torch.randn(2, 32, 16, 96, 96, device=device)
    return _training(model, lambda: model(clips))


def recurrent(kind: Callable[..., nn.Module], device: torch.device) -> Step:
    model = kind(256, 512, num_layers=2).to(device)
    sequences = torch.randn(200, 64, 256, device=device)
    return _training(model, lambda: model(sequences)[0])


def packed_lstm(device: torch.device) -> Step:
    model = nn.LSTM(256, 384, num_layers=3, bidirectional=True, dropout=0.1).to(device).half()
    sequences = torch.randn(200, 64, 256, device=device, dtype=torch.float16)
    lengths = torch.arange(200, 72, -2)
    return _training(model, lambda: model(pack_padded_sequence(sequences, lengths))[0].data)


def attention(is_masked: bool, device: torch.device) -> Step:
    """torch picks the kernel by the card: cuDNN's, flash or the memory-efficient one."""
    model = nn.Linear(1024, 3 * 1024, device=device, dtype=torch.float16)
    tokens = torch.randn(4, 2048, 1024, device=device, dtype=torch.float16)
    mask = torch.ones(2048, 2048, dtype=torch.bool, device=device).tril() if is_masked else None

    def predict() -> Tensor:
        q, k, v = model(tokens).unflatten(-1, (3, 16, 64)).permute(2, 0, 3, 1, 4)
        return functional.scaled_dot_product_attention(q, k, v, mask, is_causal=not is_masked)

    return _training(model, predict)


def compiled(device: torch.device) -> Step:
    # The compiler allocates to time its kernels, so both sides must start without a cache.
    torch.compiler.config.force_disable_caches = True
    model = nn.Sequential(
        nn.LayerNorm(1024), nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024)
    ).to(device)
    tokens, fused = torch.randn(16384, 1024, device=device), torch.compile(model)
    return _training(model, lambda: fused(tokens))


def fft(device: torch.device) -> Step:
    """cuFFT needs a workspace for a length with a large prime factor."""
    model, signals = nn.Linear(64, 10007).to(device), torch.randn(1024, 64, device=device)
    return _training(model, lambda: torch.fft.rfft(model(signals)).abs())


def eigh(device: torch.device) -> Step:
    model, rows = nn.Linear(16, 16).to(device), torch.randn(512, 64, 16, device=device)
    rows /= 8  # or training diverges, and cuSOLVER raises

    def predict() -> Tensor:
        features = model(rows)
        return torch.linalg.eigh(features.mT @ features).eigenvalues

    return _training(model, predict)


def sparse_product(device: torch.device) -> Step:
    nodes, neighbours = 65536, 16
    starts = torch.arange(0, nodes * neighbours + 1, neighbours)
    columns = torch.arange(0, nodes, nodes // neighbours).repeat(nodes)
    edges = torch.sparse_csr_tensor(
        starts, columns, torch.ones(len(columns)), (nodes, nodes), check_invariants=False
    ).to(device)
    model, features = nn.Linear(128, 128).to(device), torch.randn(nodes, 128, device=device)
    return _training(model, lambda: edges @ model(features))


STEPS: dict[str, Callable[[torch.device], Step]] = {
    "conv2d": conv2d,
    "conv2d-channels-last": conv2d_channels_last,
    "conv3d": conv3d,
    "lstm": partial(recurrent, nn.LSTM),
    "gru": partial(recurrent, nn.GRU),
    "rnn": partial(recurrent, nn.RNN),
    "lstm-packed": packed_lstm,
    "attention-causal": partial(attention, False),
    "attention-masked": partial(attention, True),
    "compiled": compiled,
    "fft": fft,
    "eigh": eigh,
    "sparse-product": sparse_product,
}
