"""What a library needs beyond the virtual GPU, applied when the script imports it. One file a library."""

from functools import partial

from ..fastforward.skipping import Skipper
from ..gpu.gpu import VirtualGpu
from ..imports import when_imported
from . import (
    bitsandbytes,
    extensions,
    flash_attn,
    huggingface_hub,
    lightning,
    routing,
    safetensors,
    torch_files,
    torchvision,
    transformers,
    triton,
)

_ADAPTERS = {
    "bitsandbytes.cextension": bitsandbytes.replace_native_library,
    "bitsandbytes.cuda_specs": bitsandbytes.stay_quiet,
    "bitsandbytes.functional": bitsandbytes.adapt_functions,
    "huggingface_hub.file_download": huggingface_hub.download_headers,
    "safetensors": safetensors.read_headers,
    "safetensors.torch": safetensors.write_headers,
    "torch.serialization": torch_files.leave_out_weights,
    "torchvision.ops": torchvision.autocast_operators,
    "transformers.modeling_utils": flash_attn.supply_to_transformers,
    "triton.runtime.autotuner": triton.skip_tuning,
    "triton.runtime.driver": triton.answer_for_the_driver,
    "triton.runtime.jit": triton.record_launches,
}
_SKIPPING_AHEAD = {
    "lightning.pytorch.loops.training_epoch_loop": lightning.bring_forward,
    "pytorch_lightning.loops.training_epoch_loop": lightning.bring_forward,
    "transformers.generation.utils": transformers.shorten_generation,
    "transformers.trainer_callback": transformers.bring_forward,
}


def install(gpu: VirtualGpu) -> None:
    extensions.install(gpu)
    flash_attn.install(gpu)
    routing.install(gpu)
    for name, adapt in _ADAPTERS.items():
        when_imported(name, partial(adapt, gpu))


def help_to_skip_ahead(skipper: Skipper) -> None:
    skipper.install()
    for name, adapt in _SKIPPING_AHEAD.items():
        when_imported(name, partial(adapt, skipper))
