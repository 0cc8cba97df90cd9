"""fastai's quick start, on a directory that holds `train` and one other split."""

import json
import sys
from pathlib import Path

from fastai.vision.all import ImageDataLoaders, Resize, accuracy, vision_learner

data = Path(sys.argv[1])
held_out = next(path.name for path in data.iterdir() if path.is_dir() and path.name != "train")
loaders = ImageDataLoaders.from_folder(data, valid=held_out, item_tfms=Resize(224))
learner = vision_learner(loaders, "resnet18.tv_in1k", metrics=accuracy)
with learner.no_bar():
    learner.fine_tune(1)
print(json.dumps({"accuracy": learner.recorder.values[-1][-1]}))
