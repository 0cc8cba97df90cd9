# The most accurate: a larger backbone, or a wider network trained for longer.
defaults:
  - base
  - _self_

recipe: best
