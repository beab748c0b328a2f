"""The Hugging Face ``Trainer``. It reads through accelerate, and sets the prepared loader's count to its epoch."""

from typing import Any

from .._arguments import length_if_any
from .lookup import running
from .torch_loaders import Reader


def describe(reader: Reader, loader: Any) -> None:
    if (trainer := running(("transformers.trainer",), having="is_in_train")) is None:
        return
    reader.restarts, reader.has_lost_count = 0, False
    reader.trains = trainer.is_in_train and loader is not trainer.callback_handler.eval_dataloader
    batches = length_if_any(trainer.callback_handler.train_dataloader)
    if not reader.trains or not batches or trainer.args.ignore_data_skip:
        return
    # A resume finds its place by dividing the saved steps. The state also holds the place that those had reached.
    per_step, saved = trainer.args.gradient_accumulation_steps, trainer.state.epoch or 0
    epoch = trainer.state.global_step // -(-batches // per_step)
    place = epoch + reader.skipped / batches
    if epoch == reader.count and round(abs(place - saved) * batches) >= per_step:
        reader.refusal = (
            f"the Trainer was saved at epoch {saved:.2f} and would go on at epoch {place:.2f}, since it finds its "
            "place from the step count. Resume with the saved product of ranks, batch size and accumulation steps"
        )
