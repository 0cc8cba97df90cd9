# 2,000 generated drawings of X and O.
defaults:
  - base
  - _self_

dataset: xo
source: data
