"""Rebuild fashion_sample.zip from the folder that holds Fashion-MNIST's original files."""

import gzip
import io
import sys
import zipfile
from pathlib import Path

import numpy as np
from PIL import Image

CLASSES = "t-shirt trouser pullover dress coat sandal shirt sneaker bag ankle_boot"
EACH = 400


def read(name: str, header: int) -> np.ndarray:
    content = gzip.decompress(Path(sys.argv[1], name).read_bytes())
    return np.frombuffer(content, np.uint8, offset=header)


images = read("train-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
labels = read("train-labels-idx1-ubyte.gz", 8)
with zipfile.ZipFile(Path(__file__).with_name("fashion_sample.zip"), "w") as archive:
    for label, name in enumerate(CLASSES.split()):
        for index in np.flatnonzero(labels == label)[:EACH]:
            encoded = io.BytesIO()
            Image.fromarray(images[index]).save(encoded, "PNG", optimize=True)
            archive.writestr(zipfile.ZipInfo(f"{name}/{index:04}.png"), encoded.getvalue())
