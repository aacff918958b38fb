"""What a library needs beyond the virtual GPU, applied when the script imports it."""

from functools import partial

from ..fastforward.control import FastForward
from ..gpu.gpu import VirtualGpu
from ..imports import when_imported
from . import bitsandbytes, checkpoints, custom_kernels, flash_attn, huggingface_hub, trainers

_ADAPTERS = {
    "bitsandbytes.cextension": bitsandbytes.replace_native_library,
    "bitsandbytes.cuda_specs": bitsandbytes.stay_quiet,
    "bitsandbytes.functional": bitsandbytes.adapt_functions,
    "huggingface_hub.file_download": huggingface_hub.download_headers,
    "safetensors": checkpoints.read_headers,
    "safetensors.torch": checkpoints.write_headers,
    "torch.serialization": checkpoints.leave_out_weights,
    "torchvision.ops": custom_kernels.autocast_operators,
    "transformers.modeling_utils": flash_attn.supply_to_transformers,
    "triton.runtime.autotuner": custom_kernels.skip_tuning,
    "triton.runtime.driver": custom_kernels.answer_for_the_driver,
    "triton.runtime.jit": custom_kernels.record_launches,
}
_FAST_FORWARD = {
    "lightning.pytorch.loops.training_epoch_loop": trainers.bring_validation_forward,
    "pytorch_lightning.loops.training_epoch_loop": trainers.bring_validation_forward,
    "transformers.generation.utils": trainers.shorten_generation,
    "transformers.trainer_callback": trainers.bring_forward,
}


def install(gpu: VirtualGpu) -> None:
    custom_kernels.install(gpu)
    flash_attn.install(gpu)
    for name, adapt in _ADAPTERS.items():
        when_imported(name, partial(adapt, gpu))


def install_fast_forward(fast_forward: FastForward) -> None:
    fast_forward.install()
    for name, adapt in _FAST_FORWARD.items():
        when_imported(name, partial(adapt, fast_forward))
