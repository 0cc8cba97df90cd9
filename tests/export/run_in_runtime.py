"""Run a directory's models in the runtime on PYTHONPATH, and print each one's largest error."""

import importlib
import json
import sys
from pathlib import Path

import numpy as np

runtime_name, directory = sys.argv[1:]
runtime = importlib.import_module("cv2" if runtime_name.startswith("opencv") else runtime_name)


def load_model(path):
    """Return a function from an input batch to probabilities."""
    if runtime_name == "onnxruntime":
        session = runtime.InferenceSession(path)
        return lambda batch: session.run(None, {"image": batch})[0]
    if runtime_name == "openvino":
        model = runtime.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        return lambda batch: model(batch)[0]
    network = runtime.dnn.readNetFromONNX(path)
    return lambda batch: network.setInput(batch) or network.forward().copy()


print(runtime.__version__)
for path in sorted(Path(directory).glob("*.onnx")):
    case = np.load(path.with_suffix(".npz"))
    try:
        run_model = load_model(str(path))
    except Exception:
        print(json.dumps([path.stem, "rejected"]))
    else:
        actual = np.concatenate([run_model(batch) for batch in case["batches"]])
        print(json.dumps([path.stem, float(np.abs(actual - case["expected"]).max())]))
