# Edit any file in conf/, then run `dvc repro`. To try something without editing:
#   dvc exp run -S model=fastnet -S train.epochs=3
defaults:
  - optional convline: defaults  # for any setting that these files leave out
  - data: sample  # or folder, xo, mnist, fashion_mnist, cifar10
  - model: auto  # or pretrained, fastnet, textbook, custom
  - train: balanced  # or fast, best
  - train/optimizer: null  # or sgd, adamw; null: as in train/base.yaml
  - train/scheduler: null  # or cosine, one_cycle
  - train/loss: null  # or cross_entropy, binary_cross_entropy
  - _self_

seed: 0  # for training; data.split_seed is the one that moves images between splits

evaluate:
  target_precision: null  # such as 0.99: less confident answers are marked unsure
  positive: null  # a class that must not be missed...
  target_recall: null  # ...and the share of it to find, such as 0.98
  threshold: null  # or the probability from which it is the answer, by hand
  class_mix: data  # how common classes are in use: data, equal, or {ok: 0.99, defect: 0.01}
  folds: auto  # cross-validation; auto: where validation is thin; null: never
  require: {}  # floors, such as {val.accuracy: 0.9}; below one, the old model stays

export:
  int8: false  # also write outputs/int8/model.onnx, if it is as accurate
  portable: false  # also write outputs/portable/model.onnx, for other runtimes
  outputs: []  # further outputs of the ONNX file: [embedding]

tracking:
  project_name: null  # set by init, so that a renamed or cloned project keeps its runs
  project_id: null  # set by init; tells projects with one name apart in a shared store
  uri: null  # null: MLFLOW_TRACKING_URI, or else SQLite in mlruns/
  experiment: null  # null: named after the project
  model_name: null  # in the registry; null: named after the project
  send_pictures: false  # whether the report sent to a tracking server shows your images

hydra:
  searchpath: [pkg://convline.config.defaults]
