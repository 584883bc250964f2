import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Captions(Dataset):
    def __init__(self):
        self.records = [str(number).zfill(3000) for number in range(40_000)]

    def __len__(self):
        return len(self.records) // 250

    def __getitem__(self, index):
        lengths = [len(text) for text in self.records[index * 250 : (index + 1) * 250]]
        return torch.tensor(lengths) / 3000


model = nn.Linear(250, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
for batch in DataLoader(Captions(), batch_size=2, num_workers=1):
    model(batch).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
