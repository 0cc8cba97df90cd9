"""One training run of airbench (Jordan, arXiv:2404.00498) on CIFAR-10 in class directories.

`convert` writes the images to ./cifar10 in the form that airbench loads. `eager` runs its packaged
`train94`, and `compiled` runs airbench94_muon.py once, without that script's warm-up run.
"""

import argparse
import json
import runpy
import sys
from pathlib import Path

import torch


def convert_images(data_directory):
    from torch.utils.data import DataLoader
    from torchvision import datasets, transforms

    Path("cifar10").mkdir()
    for split in ("train", "test"):
        dataset = datasets.ImageFolder(data_directory / split, transforms.PILToTensor())
        loader = DataLoader(dataset, 1000, shuffle=True, num_workers=4)
        images, labels = map(torch.cat, zip(*loader, strict=True))
        images = images.permute(0, 2, 3, 1).contiguous()
        content = {"images": images, "labels": labels, "classes": dataset.classes}
        torch.save(content, f"cifar10/{split}.pt")


def train_eager(checkout):
    sys.path.insert(0, str(checkout))
    import airbench

    return vars(airbench), airbench.train94(verbose=False)


def train_compiled(checkout):
    script = runpy.run_path(str(checkout / "airbench94_muon.py"))
    network = script["CifarNet"]().cuda().to(memory_format=torch.channels_last)
    network.compile(mode="max-autotune")
    script["main"](0, network)
    return script, network


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["convert", "eager", "compiled"])
    parser.add_argument("directory", type=Path, help="the images, or a checkout of airbench")
    arguments = parser.parse_args()
    if arguments.mode == "convert":
        convert_images(arguments.directory)
    else:
        train = train_eager if arguments.mode == "eager" else train_compiled
        namespace, network = train(arguments.directory)
        loader = namespace["CifarLoader"]("cifar10", train=False, batch_size=2000)
        plain, augmented = (namespace["evaluate"](network, loader, level) for level in (0, 2))
        print(json.dumps({"accuracy": plain, "tta_accuracy": augmented}))
