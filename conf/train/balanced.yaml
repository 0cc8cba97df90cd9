# The default: a head and then the backbone's last blocks, or a full run from scratch.
defaults:
  - base
  - _self_

recipe: balanced
