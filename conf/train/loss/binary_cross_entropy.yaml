_target_: torch.nn.BCEWithLogitsLoss  # for several labels per image
