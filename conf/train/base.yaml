# Settings for every recipe. `auto` follows the recipe and the data, and each run prints its choices.
epochs: auto
lr: auto
batch_size: auto
tune: auto  # how much of a pretrained backbone learns: head, tail (its last blocks) or all
patience: null  # stop after this many epochs without a better validation score
weight_decay: auto
label_smoothing: auto  # with any, the training loss levels off above zero

# Mirroring and hue can destroy classes, such as left and right, or red and green. So hue is off, and
# `auto` adds mirror images only for a backbone on a small set, where a trial shows that they are safe.
# With a pretrained backbone any augmentation is slower, since its output can no longer be cached.
augment:
  shift: auto  # share of the side; auto: a little, unless features are cached
  mirror: auto  # left to right
  flip: auto  # top to bottom
  rotate: 0  # degrees
  zoom: 0  # 0.2: from 80% to 120%
  brightness: 0  # 0.2: brightness and contrast from 80% to 120%
  hue: 0  # degrees round the colour wheel
  erase: 0  # side of a blanked square, as a share of the image's

# Hydra components, from a library or from a file in the project. Each replaces convline's own.
optimizer: auto  # such as {_target_: torch.optim.SGD, momentum: 0.9}
scheduler: auto  # such as {_target_: torch.optim.lr_scheduler.OneCycleLR}
loss: auto  # such as {_target_: losses.FocalLoss, gamma: 2}, for a class in losses.py
transforms: []  # such as [{_target_: torchvision.transforms.v2.GaussianBlur, kernel_size: 3}]
callbacks: []  # such as [{_target_: pytorch_lightning.callbacks.LearningRateMonitor}]
trainer: {}  # arguments for Lightning's Trainer, such as {gradient_clip_val: 1.0}

accelerator: auto  # a CUDA GPU if there is one; or cpu, gpu
precision: auto  # mixed on a GPU and float32 on a CPU; or float32, bfloat16
devices: 1  # GPUs, or CPU processes, on each node
nodes: 1
launcher: []  # what starts training on several nodes, such as [srun, python]
