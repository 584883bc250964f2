from collections import defaultdict

import torch
from torch import nn


def log_metrics(logs, codes, loss):
    logs["loss"].append(loss.item())
    logs["z"].append(codes.detach()[::10])


def main():
    encoder, decoder = nn.Linear(64, 1024), nn.Linear(1024, 64)
    optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()])
    logs = defaultdict(list)
    for _ in range(60):
        batch = torch.randn(128, 64)
        codes = encoder(batch).relu()
        loss = (decoder(codes) - batch).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        log_metrics(logs, codes, loss)


main()
