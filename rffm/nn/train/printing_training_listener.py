"""Progress as lines on standard output."""

from rffm.nn.train.training_listener import TrainingListener


class PrintingTrainingListener(TrainingListener):
    def on_epoch_completed(self, mean_loss: float, epoch: int) -> None:
        print(f"epoch {epoch}: training loss {mean_loss:.3f}", flush=True)

    def on_validation_completed(self, mean_loss: float, epoch: int) -> None:
        print(f"epoch {epoch}: validation loss {mean_loss:.3f}", flush=True)

    def on_training_completed(self, best_loss: float, best_epoch: int, total_epochs: int) -> None:
        epochs = f"{total_epochs} epoch{'s' * (total_epochs != 1)}"
        print(f"trained for {epochs}, and kept epoch {best_epoch}, with loss {best_loss:.3f}", flush=True)
