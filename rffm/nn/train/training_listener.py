"""The calls that a trainer makes as it goes."""


class TrainingListener:
    """Override those that you want. Arguments come by keyword, and epochs count from 0."""

    def on_batch_completed(self, examples: int, total: int, epoch: int) -> None:
        """`examples` of the epoch's `total` are done. There is no loss, since reading one would stall a GPU."""

    def on_epoch_completed(self, mean_loss: float, epoch: int) -> None:
        """`mean_loss` is over the epoch's training examples."""

    def on_validation_completed(self, mean_loss: float, epoch: int) -> None:
        """`mean_loss` is over the validation examples."""

    def on_training_completed(self, best_loss: float, best_epoch: int, total_epochs: int) -> None:
        """The model has the weights of `best_epoch` again, the one with the lowest validation loss."""

    def on_training_interrupted(self) -> None:
        """An error or Ctrl-C is about to end the training."""
