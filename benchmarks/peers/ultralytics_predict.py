"""Ultralytics on its own ONNX export of yolo26n-cls. Without an argument, makes that export."""

import sys

from ultralytics import YOLO, settings

if len(sys.argv) == 1:
    settings.update({"sync": False})  # its telemetry
    YOLO("yolo26n-cls.yaml").export(format="onnx", imgsz=224)  # random weights take as long
else:
    model = YOLO("yolo26n-cls.onnx", task="classify")
    for result in model.predict(sys.argv[1], imgsz=224, stream=True, verbose=False):
        print(result.path, result.probs.top1)
