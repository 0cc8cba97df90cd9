# Each stage depends on what configure writes: the settings that it uses, a manifest of the images,
# and a hash of its code and library versions. Add stages of your own; `convline upgrade` keeps them.
stages:
  configure:
    cmd: convline stage configure
    always_changed: true
    meta: {convline_format: 3}
    outs:
      - params.yaml: {cache: false, persist: true}
      - work/configured

  prepare:
    cmd: convline stage prepare
    deps:
      - work/configured/code/prepare
      - work/configured/settings/prepare.json
      - work/configured/manifest.jsonl
    outs:
      - work/prepared
      - outputs/splits.csv
      - outputs/audit.csv

  train:
    cmd: convline stage train
    deps:
      - work/configured/code/train
      - work/configured/settings/train.json
      - work/prepared/dataset.json
      - work/prepared/examples.npy
    outs:
      - work/trained
      - outputs/history.csv

  evaluate:
    cmd: convline stage evaluate
    deps:
      - work/configured/code/evaluate
      - work/configured/settings/evaluate.json
      - work/prepared
      - work/trained
    outs:
      - work/evaluated
      - outputs/predictions.csv
      - outputs/suspect_labels.csv
    metrics:
      - outputs/metrics.json

  export:
    cmd: convline stage export
    deps:
      - work/configured/code/export
      - work/configured/settings/export.json
      - work/prepared/dataset.json
      - work/trained
      - work/evaluated/evaluation.json
    outs:
      - work/candidate.onnx

  check:
    cmd: convline stage check
    deps:
      - work/configured/code/check
      - work/configured/settings/check.json
      - work/prepared
      - work/trained
      - work/evaluated
      - work/candidate.onnx
    outs:
      - outputs/model.onnx: {persist: true}  # so that a failed run leaves the last good model
      - outputs/check.json
      - outputs/int8
      - outputs/portable

  suggest:
    cmd: convline stage suggest
    deps:
      - work/configured/code/suggest
      - work/configured/unlabelled.jsonl
      - work/prepared
      - outputs/model.onnx
    outs:
      - outputs/to_label.csv

  report:
    cmd: convline stage report
    deps:
      - work/configured/code/report
      - work/configured/settings/report.json
      - work/prepared
      - work/trained
      - work/evaluated
      - outputs/audit.csv
      - outputs/model.onnx
      - outputs/check.json
    outs:
      - work/reported
      - outputs/report.html: {cache: false}  # it shows your images, so it is never pushed

params:
  - params.yaml

plots:
  - Accuracy:
      x: epoch
      y: {outputs/history.csv: [val_accuracy, val_balanced_accuracy]}
      y_label: accuracy
  - Loss:
      x: epoch
      y: {outputs/history.csv: [train_loss, val_loss]}
      y_label: loss
  - Confusion on validation and test:
      template: confusion
      x: prediction
      y: {outputs/predictions.csv: label}
