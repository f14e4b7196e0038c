"""Training hyperparameters. The defaults are the thesis's, with early stopping."""

from pydantic import BaseModel, ConfigDict, Field, PositiveInt


class TrainingSettings(BaseModel):
    """`patience` counts epochs without a better validation loss; None trains to `max_epochs`.

    With `refit`, the network is trained again on all training rows for the best number of epochs.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    max_epochs: PositiveInt = 300
    patience: PositiveInt | None = 40
    refit: bool = True
    validation_share: float = Field(default=0.2, ge=0, lt=1)
    batch_size: PositiveInt = 128
    learning_rate: float = Field(default=5e-4, gt=0)
    weight_decay: float = Field(default=1e-6, ge=0)
    hidden: tuple[PositiveInt, ...] = (64, 64)
    dropout: float = Field(default=0.1, ge=0, lt=1)


def choose_training_overrides(row_count: int) -> dict[str, float]:
    """Return overrides for a user's table. A small one has few steps per epoch, so more epochs."""
    epochs = min(max(2_000_000 // max(row_count, 1), 10), 1000)
    return {"max_epochs": epochs, "patience": max(epochs // 10, 3), "learning_rate": 2e-3}
