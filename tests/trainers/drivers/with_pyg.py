import torch
from torch_geometric.nn import GCN

model = GCN(256, 512, num_layers=3, out_channels=8).cuda()
optimizer = torch.optim.Adam(model.parameters())
features, edges = torch.randn(4096, 256).cuda(), torch.randint(4096, (2, 32768)).cuda()
for _ in range(3):
    model(features, edges).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
