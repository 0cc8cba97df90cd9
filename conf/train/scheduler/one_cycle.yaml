_target_: torch.optim.lr_scheduler.OneCycleLR
pct_start: 0.3  # the fraction of the steps in which the rate rises to train.lr
