"""A training loop that uses the many ways in which scripts address a GPU."""

import copy
import os
import sys

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

assert torch.cuda.is_available()
torch.cuda.set_device(0)
torch.manual_seed(0)
torch.cuda.manual_seed_all(0)
torch.backends.cudnn.benchmark = True
torch.backends.cuda.matmul.allow_tf32 = True
device = torch.device("cuda:0")
print("card:", torch.cuda.get_device_name(device), torch.cuda.get_device_capability())


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(True))
        self.mix = nn.TransformerEncoderLayer(16, 2, 64, batch_first=True)
        self.norm = nn.RMSNorm(16)
        self.recurrent = nn.LSTM(16, 16, batch_first=True)
        self.head = nn.Linear(16, 10)

    def block(self, x):
        return self.mix(x + torch.zeros(16, device="cuda"))

    def forward(self, images):
        x = self.stem(images).flatten(2).transpose(1, 2)
        if self.training:
            assert self.head(x).dtype == torch.float16
        x = self.norm(checkpoint(self.block, x, use_reentrant=False))
        return self.head(self.recurrent(x[:, :4])[0][:, -1])


# Far larger than the card, and never on it.
archive = torch.randn(2_000_000, 3, 32, 32)
labels = torch.from_numpy(np.arange(2_000_000) % 10)
data = TensorDataset(archive, labels)
loader = DataLoader(data, 64, num_workers=2, pin_memory=True, persistent_workers=True)

model = Net().cuda()
average = copy.deepcopy(model).requires_grad_(False)
model = torch.compile(model)
optimizer = torch.optim.AdamW(model.parameters())
scaler = torch.amp.GradScaler("cuda")
generator = torch.Generator(device="cuda").manual_seed(0)
weights = torch.tensor([1.0] * 10, device=0)
assert weights.is_cuda and weights.device == device and not weights.cpu().is_cuda
assert torch.cuda.FloatTensor(3).is_cuda and weights.new_tensor([1]).is_cuda
with torch.device("cuda"):
    assert torch.ones(2).is_cuda and torch.tensor(2).is_cuda and nn.Linear(2, 2).weight.is_cuda
begin, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

for step, (images, targets) in enumerate(loader):
    model.train()
    begin.record()
    images, targets = images.to(device, non_blocking=True), targets.cuda()
    images = images + torch.randn(images.shape, device=images.device, generator=generator)
    with torch.cuda.amp.autocast():
        logits = model(images)
        loss = nn.functional.cross_entropy(logits, targets, weight=weights)
    if not torch.isfinite(loss):
        sys.exit("diverged")
    confident = logits[logits.max(-1).values > 0.5]
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    end.record()
    torch.cuda.synchronize()
    print(f"step {step}: {loss.item():.2f} {begin.elapsed_time(end):.0f} ms", loss.tolist())
    print(torch.cuda.max_memory_allocated(), logits.detach().cpu().numpy().mean())

    if step == 1:
        model.eval()
        with torch.inference_mode():
            right = sum(
                (model(x.cuda()).argmax(-1).cpu() == y).sum().item()
                for x, y in DataLoader(data, 512)
            )
    torch.save(model.state_dict(), "last.tmp")
    os.replace("last.tmp", "last.pt")
    with open("best.pt", "wb") as file:
        torch.save({"step": step}, file)
open("finished", "w").close()
