"""fastai's multi-label quick start, from its vision tutorial, on convline's own splits.csv."""

import json
import sys

import pandas
from fastai.vision.all import ImageDataLoaders, Resize, aug_transforms, vision_learner
from sklearn.metrics import average_precision_score, f1_score

directory, splits = sys.argv[1:]
table = pandas.read_csv(splits, keep_default_na=False)
table["is_valid"] = table["split"] == "test"  # it chooses nothing, so it trains on validation too
loaders = ImageDataLoaders.from_df(
    table,
    directory,
    fn_col="path",
    label_col="label",
    label_delim=";",
    valid_col="is_valid",
    item_tfms=Resize(460),
    batch_tfms=aug_transforms(size=224),
)
learner = vision_learner(loaders, "resnet50.a1_in1k")
with learner.no_bar():
    learner.fine_tune(2, 3e-2)
    probabilities, targets = learner.get_preds()
scores = {
    "mean_average_precision": average_precision_score(targets, probabilities),
    "macro_f1": f1_score(targets, probabilities >= 0.5, average="macro"),
}
print(json.dumps(scores))
