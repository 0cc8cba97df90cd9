# 4,000 Fashion-MNIST images that come with convline.
defaults:
  - base
  - _self_

source: data/fashion_sample.zip
