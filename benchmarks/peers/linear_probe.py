"""An expert's short script: frozen MobileNetV3 features from timm, and logistic regression."""

import json
import sys
from pathlib import Path

import timm
import torch
from sklearn.linear_model import LogisticRegression
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

backbone = timm.create_model("mobilenetv3_large_100.ra_in1k", pretrained=True, num_classes=0)
backbone.eval().to(memory_format=torch.channels_last)
normalise = transforms.Normalize(backbone.pretrained_cfg["mean"], backbone.pretrained_cfg["std"])
transform = transforms.Compose([transforms.Resize((224, 224)), transforms.ToTensor(), normalise])


def extract_features(directory):
    rows, labels = [], []
    with torch.inference_mode():
        for batch, targets in DataLoader(ImageFolder(directory, transform), batch_size=16):
            rows.append(backbone(batch.to(memory_format=torch.channels_last)))
            labels.append(targets)
    return torch.cat(rows).numpy(), torch.cat(labels).numpy()


train, test = (extract_features(Path(sys.argv[1], split)) for split in ("train", "test"))
print(json.dumps({"accuracy": LogisticRegression(C=0.1, max_iter=300).fit(*train).score(*test)}))
