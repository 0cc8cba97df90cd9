"""Training a network. Start at `train.train_network`.

Lightning and timm take seconds to import. So `module`, `datamodule` and `trainer` are imported only
to take gradient steps, and timm only for a pretrained backbone.
"""
