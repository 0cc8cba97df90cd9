# Written from conf/ by the configure stage: edit there. Stamp: 9795b230d8d27181fc35b025d3671c9b
data:
  dataset: null
  size: auto
  classes: {}
  exclude: []
  unlabelled: null
  multi_label: auto
  split_seed: 0
  split_shares:
    val: 0.15
    test: 0.15
  keep_splits: true
  levels: null
  label_level: null
  label_pattern: null
  group_pattern: auto
  zip_encoding: null
  tables: auto
  images: null
  columns:
    path: auto
    label: auto
    split: auto
    group: auto
  source: data/fashion_sample.zip
model:
  family: auto
  name: auto
  weights: null
  depths: auto
  arguments: {}
train:
  epochs: auto
  lr: auto
  batch_size: auto
  tune: auto
  patience: null
  weight_decay: auto
  label_smoothing: auto
  augment:
    shift: auto
    mirror: auto
    flip: auto
    rotate: 0
    zoom: 0
    brightness: 0
    hue: 0
    erase: 0
  optimizer: auto
  scheduler: auto
  loss: auto
  transforms: []
  callbacks: []
  trainer: {}
  accelerator: auto
  precision: auto
  devices: 1
  nodes: 1
  launcher: []
  recipe: balanced
seed: 0
evaluate:
  target_precision: null
  positive: null
  target_recall: null
  threshold: null
  class_mix: data
  folds: auto
  require: {}
export:
  int8: false
  portable: false
  outputs: []
tracking:
  project_name: null
  project_id: null
  uri: null
  experiment: null
  model_name: null
  send_pictures: false
