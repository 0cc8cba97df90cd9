# CIFAR-10, through torchvision.
defaults:
  - base
  - _self_

dataset: cifar10
source: data/downloads  # torchvision's root folder; what is missing is downloaded
