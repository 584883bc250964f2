"""Works out the same masks and indices on the CPU and on the GPU, and prints which differ."""

import json

import psutil
import torch
import torch.nn.functional as F

torch.manual_seed(0)
LENGTHS = torch.randint(100, 3000, (16,))
IDS = torch.randint(3, 1000, (16, 3000))


def mask(device):
    return torch.arange(3000, device=device) < LENGTHS.to(device)[:, None]


def filled_piece_by_piece(device):
    offsets = torch.empty(17, dtype=torch.int32, device=device)
    offsets[0] = 0
    offsets[1:] = mask(device).sum(1).cumsum(0)
    return offsets


def packed(device):
    positions = torch.cat([torch.arange(n, device=device) for n in LENGTHS.tolist()])
    return (positions == 0).nonzero().flatten().diff()


CASES = {
    "lengths": lambda d: F.pad(mask(d).sum(-1, dtype=torch.int32).cumsum(0), (1, 0)),
    "unpadded": lambda d: IDS.to(d)[mask(d)],
    "labels": lambda d: IDS.to(d).masked_fill(~mask(d), -100)[:, 1:].ne(-100).sum(),
    "arithmetic": lambda d: (IDS.to(d) * 3 + 1) % 7 // 2 & 1,
    "number first": lambda d: (
        (2 ** (LENGTHS.to(d) % 5) + 9999 % LENGTHS.to(d)) - (1 << LENGTHS.to(d) % 3)
    ),
    "looked up": lambda d: (
        torch.isin(3, IDS.to(d)) + torch.searchsorted(LENGTHS.to(d).cumsum(0), 9000)
    ),
    "through floats": lambda d: (mask(d).float().mean(1) * 3000).round().long(),
    "unique": lambda d: torch.cat(IDS.to(d)[0].unique(return_counts=True)),
    "counts": lambda d: IDS.to(d)[0].bincount().sort(stable=True).indices,
    "repeats": lambda d: torch.arange(16, device=d).repeat_interleave(LENGTHS.to(d)),
    "triangle": lambda d: torch.ones(64, 64, dtype=torch.bool, device=d).tril().t().sum(0),
    "pinned": lambda d: IDS.pin_memory().to(d, non_blocking=True)[:, ::2].max(1).values,
    "pieces": filled_piece_by_piece,
    "packed": packed,
}
said = {"wrong": [n for n, case in CASES.items() if not case("cuda").cpu().equal(case("cpu"))]}

torch.full((1 << 20,), -100, device="cuda")  # as a float, each half of this is NaN
square = torch.empty(1024, 1024, device="cuda")
said["leftovers"] = (square @ square).cpu().abs().sum().isnan().item()
said["experts"] = (square @ square)[:, :8].softmax(-1).topk(2).indices.flatten().bincount().tolist()

# 16 GiB of weights are made on the host, moved, saved and read back.
model = torch.nn.Sequential(*(torch.nn.Linear(16384, 16384) for _ in range(16)))
torch.save(model.cuda().state_dict(), "model.pt")
model.cpu().load_state_dict(torch.load("model.pt", map_location="cpu"))
# As an engine offloads: into a flat buffer of another type, piece by piece.
flat = torch.empty(1 << 30).pin_memory()
flat[: 1 << 28].copy_(torch.empty(1 << 28, dtype=torch.bfloat16, device="cuda"))
flat[:8].copy_(torch.ones(8, device="cuda"))
flat.mul_(0.5)
said["rss"] = psutil.Process().memory_info().rss
print(json.dumps(said))
