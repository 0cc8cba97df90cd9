"""One pass of torchvision's ImageFolder with a resize. Arguments: workers, size, directories."""

import json
import sys
import time

from torch.utils.data import ConcatDataset, DataLoader
from torchvision import datasets, transforms

started = time.perf_counter()
workers, size, *directories = sys.argv[1:]
transform = transforms.Compose([transforms.Resize((int(size),) * 2), transforms.ToTensor()])
images = ConcatDataset([datasets.ImageFolder(directory, transform) for directory in directories])
count = sum(len(labels) for _, labels in DataLoader(images, 16, num_workers=int(workers)))
print(json.dumps({"seconds": time.perf_counter() - started, "images": count}))
