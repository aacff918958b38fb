"""The result of `plan`: a rehearsal's report, and the job that was rehearsed."""

from typing import Literal

import msgspec

from windtunnel.core.results.run import RunReport

Task = Literal[
    "causal-lm", "masked-lm", "seq2seq", "vision-language", "text-classification", "token-classification",
    "question-answering", "image-classification", "speech-seq2seq",
]  # fmt: skip
Precision = Literal["fp32", "tf32", "bf16-mixed", "fp16-mixed", "auto-mixed", "bf16-true", "fp16-true", "auto-true"]
Optimizer = Literal["adamw", "adam", "sgd", "adafactor", "adamw-8bit"]
Sharding = Literal["ddp", "zero2", "fsdp", "hybrid"]
Attention = Literal["sdpa", "eager"]


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    """A job with every default filled in. What does not apply to it is None."""

    model: str
    library: Literal["transformers", "timm"]
    task: Task
    inference: bool
    batch_size: int
    """Of one forward pass on one GPU."""
    seq: int | None
    image_size: int | None
    accumulate: int
    precision: Precision
    """`mixed` keeps the weights in fp32 and `true` does not. `auto` is bf16 from Ampere on, and fp16 before."""
    optimizer: Optimizer | None
    adapter: Literal["lora", "qlora"] | None
    lora_rank: int | None
    lora_targets: list[str] | None
    """None with an adapter means every linear layer but the head."""
    checkpointing: bool
    sharding: Sharding | None
    attention: Attention | None
    """None is the library's own choice."""
    compile: bool


class PlanReport(RunReport, frozen=True, kw_only=True):
    plan: Plan
