"""Typed settings: how to train, how to decode, and the options that every method has."""

from collections.abc import Mapping
from typing import ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from cspbench.values.experts import LAYERS, PETS, ExpertKind, Lora

MAX_TOKENS = 2048
"""The most tokens of a target that is learned, or of an answer that is decoded."""

Family = Literal["t5", "decoder-only"]


class Settings(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        defer_build=True,
        use_attribute_docstrings=True,
    )

    def but(self, **changes: object) -> Self:
        """Return a copy with some values changed."""
        return self.model_validate({**dict(self), **changes})


class Training(Settings):
    """One stage of training."""

    lr: PositiveFloat = Field(le=1e30)
    """The peak learning rate."""
    later_lr: PositiveFloat | None = Field(default=None, le=1e30)
    """The learning rate of a backbone that is already fine-tuned. Setting `lr` alone sets both."""
    batch_size: PositiveInt
    """Examples per step. Experts that are trained together each take this many."""
    epochs: PositiveInt
    """The most passes over the training rows."""
    epochs_without_dev: PositiveInt | None = None
    """A lower cap for training that has no dev rows to stop on."""
    first_check: PositiveInt = 1
    """The first epoch after which dev rows are scored."""
    check_every: PositiveInt = 1
    """Epochs from one dev check to the next."""
    patience: PositiveInt | None = None
    """Early stopping: stop after this many dev checks in a row that are worse than the best."""
    dev_score: Literal["forced", "decoded"] = "forced"
    """"forced" needs one pass: a row is right when greedy decoding would give its gold tokens.
    "decoded" runs the search and compares text, ignoring white space."""
    optimizer: Literal["adam", "adafactor"] = "adam"
    """Both use `lr` as given."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled from the gradient, as in AdamW."""
    clip: PositiveFloat = 5.0
    """Gradient clipping: the largest norm of a step's gradient."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the learning rate rises from zero."""
    decay: bool = True
    """Whether the learning rate falls linearly to zero over the epochs."""
    restart_optimizer: bool = False
    """Whether the optimiser forgets its moments at every epoch."""
    dropout: bool = True
    """Whether the backbone's dropout is on."""

    def but(self, **changes: object) -> Self:
        """Return a copy with some values changed. A new `lr` alone also sets `later_lr`."""
        return super().but(**({"later_lr": None} if "lr" in changes else {}) | changes)


class Decoding(Settings):
    beams: int = Field(default=4, ge=1, le=64)
    """The width of the beam search. 1 is greedy decoding."""
    min_tokens: NonNegativeInt = 0
    """The fewest tokens of an answer."""
    max_tokens: int = Field(default=256, ge=1, le=MAX_TOKENS)
    """The most tokens of an answer. Unless set, a run raises it to hold every training target."""
    batch_size: PositiveInt = 128
    """Questions in a batch. A T5 on a CPU takes twice this many beams instead, and at most 256."""
    check: bool = False
    """Whether the language checks the beams. SQL takes the best that compiles, and repairs it."""


STANDARD = Training(lr=1e-3, batch_size=16, epochs=16, first_check=12, check_every=2, dropout=False)
"""The default of every training stage. A method changes `lr` and `batch_size`, not `epochs`."""


class CommonOptions(Settings):
    """The options of every method. These defaults are the `standard` recipe."""

    backbone: Training = STANDARD.but(later_lr=STANDARD.lr)
    """How the whole model is fine-tuned."""
    expert: Training = STANDARD.but(lr=6e-3, batch_size=8)
    """How each expert is trained."""
    decoding: Decoding = Decoding()
    """How answers are written."""
    max_input_tokens: PositiveInt = 512
    """A longer schema keeps what best matches the question, and any other input its end.
    Prompts do not count."""
    mixed_precision: bool = True
    """Whether matmuls run in bf16, where the GPU or CPU supports it."""
    adapt_rank: PositiveInt | None = None
    """If set, the backbone is fine-tuned through a LoRA of this rank, which is then merged."""
    quantize: Literal["4bit"] | None = None
    """Freeze the backbone in 4 bits with bitsandbytes. It is then fine-tuned by `adapt_rank`."""
    instruction: str | None = None
    """What a decoder-only model reads before each input. By default it is the language's."""

    needs_full_gradients: ClassVar[bool] = False
    """Whether the method reads or changes the gradients of the backbone's own weights."""
    needs_full_weights: ClassVar[bool] = False
    """Whether the method does arithmetic on the backbone's weights, which 4 bits do not allow."""
    replaces: ClassVar[Mapping[str, str]] = {}
    """Options that, once set, take the place of another, such as `{"memory_budget": "memory"}`."""

    @model_validator(mode="after")
    def _has_its_weights_and_gradients(self) -> Self:
        remedy = "Leave that option unset, or use a method that trains LoRAs"
        if self.needs_full_gradients and (self.quantize or self.adapt_rank):
            option = "quantize" if self.quantize else "adapt_rank"
            raise ValueError(
                f"it works on every weight's gradient, so it cannot use {option}. {remedy}"
            )
        if self.quantize and self.needs_full_weights:
            raise ValueError(
                f"it does arithmetic on the weights, so it cannot use quantize. {remedy}"
            )
        if self.quantize and not self.adapt_rank:
            raise ValueError("4-bit weights cannot be trained, so quantize needs an adapt_rank")
        return self

    @property
    def uses_llm(self) -> bool:
        """Whether these options call for an LLM, in a method that does not always need one."""
        return False

    @property
    def required_language(self) -> str | None:
        """The one language, such as "sql", on which the method works with these options."""
        return None

    @property
    def required_family(self) -> Family | None:
        """The one family of backbone with which these options work. A T5 reads no instruction."""
        return None if self.instruction is None else "decoder-only"

    def instruction_for(self, default: str) -> str:
        """Return the text before each input: `instruction` on a line of its own, or `default`."""
        if self.instruction is None:
            return default
        return self.instruction and f"{self.instruction.rstrip()}\n"

    @property
    def language_reason(self) -> str:
        """Why the method needs its `required_language`, and which option would lift the need."""
        return ""


class ExpertOptions(CommonOptions):
    """The options of a method that fine-tunes the backbone once, and then trains experts."""

    backbone: Training = STANDARD
    rank: PositiveInt = 8
    """The rank of each LoRA."""
    alpha: PositiveFloat = 16
    """A LoRA's change is scaled by alpha / rank."""
    layers: Literal["qv", "all"] = "qv"
    """Where a LoRA acts: on attention's queries and values, or on each linear layer of a block."""

    @property
    def lora(self) -> Lora:
        return Lora(self.rank, self.alpha, LAYERS[self.layers])

    def kind(self, pet: str) -> ExpertKind:
        """Return the module that a `pet` option names, sized by these options if it is a LoRA."""
        return self.lora if pet == "lora" else PETS[pet]
