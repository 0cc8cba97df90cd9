"""A ResNet-50 fine-tune as one would first write it. Arguments: the data directory, the epochs."""

import json
import os
import sys
from pathlib import Path

import pytorch_lightning as pl
import timm
import torch
from torch.utils.data import DataLoader
from torchvision import datasets, transforms


class Plain(pl.LightningModule):
    def __init__(self, classes):
        super().__init__()
        self.network = timm.create_model("resnet50.a1_in1k", pretrained=True, num_classes=classes)

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.network(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("accuracy", (self.network(batch[0]).argmax(1) == batch[1]).float().mean())

    def on_train_epoch_end(self):
        print(f"Epoch {self.current_epoch + 1}")

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-4)


if __name__ == "__main__":
    normalise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    steps = transforms.Compose([transforms.Resize((224, 224)), transforms.ToTensor(), normalise])
    train, test = (datasets.ImageFolder(Path(sys.argv[1], s), steps) for s in ("train", "test"))
    loaders = [DataLoader(s, 32, s is train, num_workers=os.cpu_count()) for s in (train, test)]
    trainer = pl.Trainer(
        max_epochs=int(sys.argv[2]),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(Plain(len(train.classes)), *loaders)
    print(json.dumps({"accuracy": trainer.callback_metrics["accuracy"].item()}))
