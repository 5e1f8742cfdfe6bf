"""Progress as a live bar on a terminal, and as plain lines in a pipe."""

from rffm.display import Display
from rffm.nn.train.printing_training_listener import PrintingTrainingListener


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
