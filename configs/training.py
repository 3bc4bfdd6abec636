"""What `outrider train-draft` is asked for. Each field is a flag."""

from pydantic import Field

from .settings import ModelSettings


class TrainingSettings(ModelSettings):
    output: str = Field(min_length=1, description="the folder to write the head to")
    num_conversations: int = Field(30_000, ge=2, description="how many the model writes")
    max_answer_tokens: int = Field(320, ge=4, description="the longest answer among them")
    epochs: int = Field(5, ge=1, description="passes over the conversations")
    batch_tokens: int = Field(12_288, ge=16, description="tokens in a training step")
    learning_rate: float = Field(2e-3, gt=0, allow_inf_nan=False, description="at its peak")
    draft_vocab_size: int | None = Field(
        None, ge=16, description="tokens that the head can guess (by default a quarter of them)"
    )
    seed: int = Field(0, ge=0, lt=2**31, description="of the conversations and the training")
