import torch
from PIL import Image
from torch import nn

model, previews = nn.Linear(16, 16).eval(), []
with torch.no_grad():
    for step in range(120):
        model(torch.randn(4, 16))
        previews.append(Image.new("RGB", (512, 512), (step, 1, 1)))
