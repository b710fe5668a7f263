"""The model of vit-large-fp32 on one of four ranks, with FSDP and checkpointing for each layer."""

import json

import torch
import torch.nn.functional as F
from lightning.fabric import Fabric
from lightning.fabric.strategies import FSDPStrategy
from torch import nn

WIDTH = 1024


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.LayerNorm(WIDTH)
        self.attention = nn.MultiheadAttention(WIDTH, 16, batch_first=True)
        self.second = nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, tokens):
        h = self.first(tokens)
        h = self.attention(h, h, h, need_weights=False)[0]
        h = h + tokens
        return h + self.mlp(self.second(h))


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(3, WIDTH, 16, stride=16)
        self.layers = nn.Sequential(*(Layer() for _ in range(24)), nn.LayerNorm(WIDTH))
        self.head = nn.Linear(WIDTH, 10)
        self.places = nn.Parameter(torch.zeros(1, 197, WIDTH))
        self.summary = nn.Parameter(torch.zeros(1, 1, WIDTH))

    def forward(self, images):
        tokens = self.patches(images).flatten(2).mT
        tokens = torch.cat([self.summary.expand(len(images), -1, -1), tokens], 1)
        placed = tokens + self.places
        return self.head(self.layers(placed)[:, 0])


def batch():
    images, labels = torch.zeros(64, 3, 224, 224), torch.zeros(64, dtype=torch.long)
    return images.to(fabric.device), labels.to(fabric.device)


def run():
    for _ in range(5):
        images, labels = batch()
        scores = model(images)
        loss = F.cross_entropy(scores, labels)
        optimizer.zero_grad()
        fabric.backward(loss)
        optimizer.step()
    model.eval()
    for _ in range(2):
        images, labels = batch()
        with torch.no_grad():
            held_out = model(images)  # deliberately kept alive


strategy = FSDPStrategy(
    auto_wrap_policy={Layer}, activation_checkpointing_policy={Layer}, limit_all_gathers=False
)
fabric = Fabric(accelerator="cuda", devices=4, strategy=strategy)
fabric.launch()
model = Classifier()
model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters(), lr=5e-5))
run()
print(json.dumps({"peak_reserved": torch.cuda.max_memory_reserved()}))
