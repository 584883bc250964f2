import torch
from torch import nn


class Rectify(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.result = x.clamp(min=0)
        return ctx.result

    @staticmethod
    def backward(ctx, gradient):
        result, ctx.result = ctx.result, None
        return gradient * (result > 0)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.extra = nn.Linear(64, 512), nn.Linear(64, 512)

    def forward(self, x):
        return Rectify.apply(self.main(x)), Rectify.apply(self.extra(x))


model = TwoHeads()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(80):
    used, _ = model(torch.randn(128, 64))
    used.mean().backward()
    optimizer.step()
    optimizer.zero_grad()
