"""Lightning with DDP on two GPUs, for far more epochs than a rehearsal runs."""

import lightning
import torch
from torch.utils.data import DataLoader


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.LSTM(32, 256, batch_first=True)

    def training_step(self, batch):
        return self.layer(batch)[0].mean()

    def validation_step(self, batch):
        self.log("loss", self.layer(batch)[0].mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


loader = DataLoader(torch.randn(2000, 4, 32), 8)
trainer = lightning.Trainer(devices=2, min_epochs=50, max_epochs=100, limit_val_batches=3)
trainer.fit(Model(), loader, loader)
