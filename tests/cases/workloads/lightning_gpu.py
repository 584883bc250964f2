"""A Lightning fit on a GPU, in mixed precision, with its default logger and checkpoints."""

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(1024, 8192), torch.nn.Linear(8192, 1024))

    def training_step(self, batch, index):
        loss = torch.nn.functional.mse_loss(self.net(batch[0]), batch[0])
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch, index):
        self.log("val", torch.nn.functional.mse_loss(self.net(batch[0]), batch[0]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


data = TensorDataset(torch.randn(512, 1024))
trainer = lightning.Trainer(accelerator="gpu", devices=1, precision="bf16-mixed", max_epochs=50)
trainer.fit(Regressor(), DataLoader(data, 256), DataLoader(data, 512))
