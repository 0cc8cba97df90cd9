"""The LightningModule."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningModule
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from convline.tasks import Task
from convline.training.datamodule import Batch, ImageDataModule
from convline.training.fine_tune import TrainableNetwork
from convline.training.losses import create_loss
from convline.training.model_selection import compute_validation_metrics
from convline.training.optimizers import create_optimizer, create_scheduler
from convline.training.plan import TrainingPlan
from convline.training.settings import TrainSettings
from convline.typing import FloatArray, IntArray


class ClassifierModule(LightningModule):
    """Trains a network on `train.loss`, and logs metrics over the whole validation set.

    It holds no images, since weight averaging callbacks copy it.
    """

    def __init__(
        self,
        plan: TrainingPlan,
        settings: TrainSettings,
        trainable: TrainableNetwork,
        task: Task,
        train_targets: IntArray,
        code_directory: Path,
    ) -> None:
        super().__init__()
        self.plan = plan
        self.settings = settings
        self.trainable = trainable._replace(inputs=[])
        self.network = trainable.network  # registers its parameters
        self.task = task
        self.code_directory = code_directory
        self.loss = create_loss(settings, plan.label_smoothing, task, train_targets, code_directory)
        self.class_prior = task.compute_class_prior(train_targets).astype(np.float32)
        self.val_outputs: list[Tensor] = []
        self.val_logits: FloatArray = np.empty(0)  # [val_count, class_count], of the last epoch

    @property
    def datamodule(self) -> ImageDataModule:
        return self.trainer.datamodule  # type: ignore[attr-defined]

    def configure_optimizers(self) -> Any:
        plan, settings, directory = self.plan, self.settings, self.code_directory
        optimizer = create_optimizer(
            plan, settings, self.trainable.unfrozen, self.trainable.head, directory
        )
        loss_parameters = [p for p in self.loss.parameters() if p.requires_grad]
        if loss_parameters:
            optimizer.add_param_group({"params": loss_parameters, "weight_decay": 0.0})
        step_count = int(self.trainer.estimated_stepping_batches)
        scheduler = create_scheduler(plan, settings, optimizer, step_count, directory)
        if isinstance(scheduler, ReduceLROnPlateau):
            metric = "val_loss" if scheduler.mode == "min" else "val_accuracy"
            return [optimizer], [{"scheduler": scheduler, "monitor": metric}]
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.network(*inputs).float()

    def on_train_epoch_start(self) -> None:
        # Frozen layers keep their batch norm statistics.
        self.network.eval()
        if self.plan.backbone_arguments:  # they may add dropout anywhere in the backbone
            for layer in self.network.modules():
                layer.training = not hasattr(layer, "running_mean")
        self.trainable.unfrozen.train()

    def training_step(self, batch: Batch) -> Tensor:
        inputs, targets = batch
        loss = self.loss(self(*inputs), targets)
        self.log("train_loss", loss, on_step=False, on_epoch=True, batch_size=1, sync_dist=True)
        return loss

    def validation_step(self, batch: Batch) -> Tensor:
        self.val_outputs.append(self(*batch[0]))
        return self.val_outputs[-1]

    def on_validation_epoch_end(self) -> None:
        shards: Any = self.all_gather(torch.cat(self.val_outputs))
        self.val_outputs.clear()
        self.log_dict(self._score_val_logits(shards.flatten(end_dim=-2)))

    @torch.no_grad()
    def validate_network(self) -> dict[str, float]:
        """Return the validation metrics of the current weights, outside Lightning's loops."""
        self.network.eval()
        batches = self.datamodule.create_ordered_loader(self.datamodule.val_indices)
        return self._score_val_logits(torch.cat([self(*inputs) for inputs, _ in batches]))

    def _score_val_logits(self, logits: Tensor) -> dict[str, float]:
        """Store `logits`, without any padding, as `val_logits`, and return their metrics."""
        targets = self.datamodule.targets[self.datamodule.val_indices]
        self.val_logits = logits[: len(targets)].cpu().numpy()
        return compute_validation_metrics(self.task, self.val_logits, targets, self.class_prior)
