"""Progress as lines on standard output, and as a live bar."""

from rffm.display import Display
from rffm.nn.train.training_listener import TrainingListener


class PrintingTrainingListener(TrainingListener):
    def on_epoch_completed(self, mean_loss: float, epoch: int) -> None:
        print(f"epoch {epoch}: training loss {mean_loss:.3f}", flush=True)

    def on_validation_completed(self, mean_loss: float, epoch: int) -> None:
        print(f"epoch {epoch}: validation loss {mean_loss:.3f}", flush=True)

    def on_training_completed(self, best_loss: float, best_epoch: int, total_epochs: int) -> None:
        epochs = f"{total_epochs} epoch{'s' * (total_epochs != 1)}"
        print(f"trained for {epochs}, and kept epoch {best_epoch}, with loss {best_loss:.3f}", flush=True)


class ProgressTrainingListener(PrintingTrainingListener):
    """The printed lines, and between them how far the epoch has come."""

    def __init__(self) -> None:
        self._display: Display | None = None

    def on_batch_completed(self, examples: int, total: int, epoch: int) -> None:
        if self._display is None:
            self._display = Display(total, f"epoch {epoch}: example")
            self._display.start()
        self._display.show(examples)

    def on_epoch_completed(self, mean_loss: float, epoch: int) -> None:
        self.on_training_interrupted()
        super().on_epoch_completed(mean_loss, epoch)

    def on_training_interrupted(self) -> None:
        if self._display is not None:
            self._display.stop()
        self._display = None
