# A first answer: the default recipe, cut short.
defaults:
  - base
  - _self_

recipe: fast
