import logging
import logging.handlers

import torch
from torch import nn

logging.getLogger("job").addHandler(logging.handlers.MemoryHandler(10**9))
logging.getLogger("job").propagate = False
model = nn.Linear(256, 256)
optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
for _ in range(60):
    output = model(torch.randn(256, 256))
    output.mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    logging.getLogger("job").warning("output %s", output.detach())
