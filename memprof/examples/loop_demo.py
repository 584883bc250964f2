"""A tiny image classifier in a plain loop, with two common mistakes."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy


def batch() -> tuple[torch.Tensor, torch.Tensor]:
    return torch.randn(16, 1, 24, 24), torch.randint(10, (16,))


def evaluate(model: nn.Module) -> float:
    """Mistake 1: gradients are on, so the sum keeps every batch's graph."""
    model.eval()
    total = torch.zeros(())
    for images, labels in (batch() for _ in range(24)):
        total = total + cross_entropy(model(images), labels)
    model.train()
    return total.item() / 24


def main() -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 22 * 22, 10))
    optimizer = torch.optim.AdamW(model.parameters())
    seen = []
    for step in range(1, 201):
        images, labels = batch()
        cross_entropy(model(images), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
        seen.append(images)  # mistake 2: every batch is kept
        if step % 50 == 0:
            print(f"step {step}: held-out loss {evaluate(model):.3f}")


if __name__ == "__main__":
    main()
