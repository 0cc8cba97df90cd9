_target_: torch.nn.CrossEntropyLoss  # for one label per image
