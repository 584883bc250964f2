"""Two steps of a model with many kinds of layer. Prints how much it has allocated."""

import json

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(1000, 64)
        self.encoder = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
        self.conv = nn.Sequential(nn.Conv1d(64, 64, 3, padding=1), nn.BatchNorm1d(64))
        self.head = nn.Linear(64, 1000)

    def forward(self, ids):
        x = self.embed(ids)
        x = x + torch.utils.checkpoint.checkpoint(self.encoder, x * 0.5, use_reentrant=False)
        return self.head(x + self.conv(x.transpose(1, 2)).transpose(1, 2))


model = Model().cuda()
optimizer = torch.optim.AdamW(model.parameters())
levels = []
for _ in range(2):
    ids = torch.randint(1000, (8, 128), device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        loss = nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten())
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    stats = torch.cuda.memory_stats()
    levels += [stats[f"{key}.all.allocated"] for key in ("allocation", "requested_bytes")]
print(json.dumps({"levels": levels, "peak": torch.cuda.max_memory_allocated()}))
