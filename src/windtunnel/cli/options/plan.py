"""The options that describe a job with no script."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated

from windtunnel.cli.options.groups import Text, option
from windtunnel.rehearsal.plan import Choices

_job = partial(option, "The job")
_count = partial(_job, "N", min=1)
_BATCH = "For each GPU. Default: 1, or 32 images."


@dataclass(frozen=True)
class PlanOptions:
    batch_size: Annotated[int | None, _count(_BATCH, "--batch-size", "--batch")] = None
    seq: Annotated[int | None, _count("Tokens in a sequence. Default: 1024, or the model's most.")] = None
    image_size: Annotated[int | None, _count("The side of an image. Default: the model's own.")] = None
    accumulate: Annotated[int, _count("Batches in one optimizer step.")] = 1
    precision: Annotated[
        Text, _job("NAME", "fp32, tf32, bf16 or fp16. Add -mixed for fp32 weights, or -true for 16-bit ones.")
    ] = None
    optimizer: Annotated[Text, _job("NAME", "adamw (the default), adam, sgd, adafactor or adamw-8bit.")] = None
    lora: Annotated[bool, _job(None, "Train low-rank adapters on frozen weights.", "--lora")] = False
    qlora: Annotated[bool, _job(None, "The same, with the frozen weights in 4 bits.", "--qlora")] = False
    lora_rank: Annotated[int | None, _count("Default: 16.")] = None
    lora_targets: Annotated[Text, _job("NAMES", "Such as q_proj,v_proj. Default: all linear layers.")] = None
    checkpointing: Annotated[bool, _job(None, "Recompute each block's activations.", "--checkpointing")] = False
    sharding: Annotated[Text, _job("KIND", "With --gpus: ddp (the default), zero2, fsdp or hybrid.")] = None
    attention: Annotated[Text, _job("KIND", "sdpa or eager. Default: the library's choice.")] = None
    compile: Annotated[bool, _job(None, "Use torch.compile.", "--compile")] = False
    inference: Annotated[bool, _job(None, "Only run the model.", "--inference")] = False
    task: Annotated[Text, _job("NAME", "Such as causal-lm or text-classification. Default: by the config.")] = None
    trust_remote_code: Annotated[
        bool, _job(None, "Let the model's repository run its own code.", "--trust-remote-code")
    ] = False

    def read(self) -> Choices:
        return Choices(**vars(self))
