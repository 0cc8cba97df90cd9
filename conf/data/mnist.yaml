# MNIST, through torchvision.
defaults:
  - base
  - _self_

dataset: mnist
source: data/downloads  # torchvision's root folder; what is missing is downloaded
