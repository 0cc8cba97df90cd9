# The classic small CNN, layer by layer. Change it, and `convline summary` shows the shapes.
family: layers
default_size: 32  # what data.size=auto means for this network
layers:
  - {type: conv, filters: 64, kernel: 3}
  - {type: relu}
  - {type: max_pool, window: 2}
  - {type: conv, filters: 32, kernel: 3}
  - {type: relu}
  - {type: max_pool, window: 2}
  - {type: conv, filters: 32, kernel: 3}
  - {type: relu}
  - {type: flatten}
  - {type: dense, units: 64}
  - {type: relu}
  - {type: dense}  # one unit for each class
