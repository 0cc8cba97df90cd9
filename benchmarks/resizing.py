"""Measure how often a caller's resizing changes a portable model's prediction. Needs OpenCV.

python benchmarks/resizing.py outputs/portable/model.onnx DIRECTORY
"""

import sys
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from convline import Predictor
from convline.images import decode_full_size, open_image
from convline.storage.filesystem import DirectoryTree

predictor, directory = Predictor(sys.argv[1]), DirectoryTree(Path(sys.argv[2]))
size = predictor.metadata.input_spec.size[::-1]
resize_methods = {
    "Pillow BILINEAR": lambda pixels: np.asarray(
        Image.fromarray(pixels).resize(size, Image.BILINEAR)
    ),
    "OpenCV INTER_AREA": lambda pixels: cv2.resize(pixels, size, interpolation=cv2.INTER_AREA),
    "OpenCV INTER_LINEAR": lambda pixels: cv2.resize(pixels, size, interpolation=cv2.INTER_LINEAR),
    "OpenCV INTER_NEAREST": lambda pixels: cv2.resize(
        pixels, size, interpolation=cv2.INTER_NEAREST
    ),
}

expected, actual = [], {name: [] for name in resize_methods}
for path in filter(directory.is_image, directory.list_files()):
    content = directory.read_bytes(path)
    expected.append([*predictor.predict_file(content).probabilities.values()])
    image = np.asarray(decode_full_size(open_image(content)))
    for name, resize in resize_methods.items():
        actual[name].append(predictor.run_graph(resize(image)[None])[0])


def predict_targets(rows):
    return predictor.task.predict_targets(np.array(rows), predictor.metadata.decision_rule).reshape(
        len(rows), -1
    )


for name, rows in actual.items():
    is_changed = (predict_targets(rows) != predict_targets(expected)).any(axis=1)
    max_difference = np.abs(np.array(rows) - expected).max()
    print(
        f"{name}: {is_changed.sum()} of {len(rows)} predictions change; "
        f"a probability by {max_difference:.2f}"
    )
