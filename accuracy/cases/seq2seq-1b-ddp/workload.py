"""A 1B encoder-decoder at 35 tokens on one rank of two, under DDP or the first FSDP."""

import argparse
import json
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

p = argparse.ArgumentParser()
p.add_argument("how", choices=["DDP", "FULL_SHARD"])
p.add_argument("--offload", action="store_true")
a = p.parse_args()
WORDS, W, LENGTH = 33278, 1024, 35


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(WORDS, W)
        self.body = nn.Transformer(W, 64, 32, 32, 4096, 0.2, batch_first=True)
        self.out = nn.Linear(W, WORDS)
        self.drop = nn.Dropout(0.2)

    def forward(self, source, target, places):
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH, device=source.device)
        both = [self.drop(self.words(ids) * W**0.5 + places[:LENGTH]) for ids in (source, target)]
        return self.out(self.body(*both, tgt_mask=mask)).log_softmax(-1).view(-1, WORDS)


dist.init_process_group("nccl")
card = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(card)
with torch.device("meta"):
    model = Net()
model.to_empty(device="cuda" if a.how == "DDP" else "cpu")
if a.how == "DDP":
    model = nn.parallel.DistributedDataParallel(model, device_ids=[card])
else:
    model = fsdp.FullyShardedDataParallel(
        model,
        device_id=card,
        use_orig_params=True,
        cpu_offload=fsdp.CPUOffload(offload_params=a.offload),
        auto_wrap_policy=ModuleWrapPolicy({nn.TransformerEncoderLayer, nn.TransformerDecoderLayer}),
    )
optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
places = torch.zeros(5000, W, device="cuda")
for step in range(3):
    source, target = (torch.zeros(1, LENGTH, dtype=torch.long).cuda() for _ in range(2))
    scores = model(source, target, places)
    loss = nn.functional.nll_loss(scores, target.view(-1))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    loss.item()
stats = torch.cuda.memory_stats()
print(
    json.dumps(
        {f"peak_{k}": stats[f"{k}_bytes.all.peak"] for k in ("allocated", "active", "reserved")}
    )
)
