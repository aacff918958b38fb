"""What a container image's tag says about its contents."""

import re
from dataclasses import dataclass

from windtunnel.diagnose.doctor.versions import Pair, pair

_CUDA = re.compile(
    r"(?:^|/)nvidia/cuda:(?P<cuda>\d{1,2}\.\d(?:\.\d)?)-(?:(?P<cudnn>cudnn[\d.]*)-)?(?P<flavour>base|runtime|devel)"
    r"(?:-(?P<system>[\w.]+))?"
)
_TORCH = re.compile(r"(?:^|/)pytorch/pytorch:(?P<torch>\d\.\d{1,2}(?:\.\d)?)-cuda(?P<cuda>\d{1,2}\.\d)(?P<rest>.*)")
_TENSORFLOW = re.compile(r"(?:^|/)tensorflow/tensorflow:(?P<version>\d\.\d{1,2}\.\d)-gpu")
_PLAIN = re.compile(r"(?:^|/)(?:python(?::(?P<python>3\.\d{1,2}))?|ubuntu|debian|rockylinux|almalinux)\b")
_REFERENCE = re.compile(r"[a-z][a-z0-9._/-]*:[\w][\w.-]*(@sha256:[0-9a-f]+)?")


@dataclass(frozen=True)
class Image:
    cuda_release: str | None = None
    """The system CUDA of one of NVIDIA's images, as its tag spells it."""
    cudnn_word: str | None = None
    flavour: str | None = None
    system: str | None = None
    torch: str | None = None
    torch_cuda: Pair | None = None
    tensorflow: str | None = None
    python: Pair | None = None
    nvcc: Pair | None = None


def looks_like_image(text: str) -> bool:
    return _REFERENCE.fullmatch(text) is not None


def parse_image(reference: str | None) -> Image | None:
    """None for an image whose tag does not say what it holds."""
    text = (reference or "").lower()
    if match := _CUDA.search(text):
        return Image(
            cuda_release=match["cuda"],
            cudnn_word=match["cudnn"],
            flavour=match["flavour"],
            system=match["system"],
            nvcc=pair(match["cuda"]) if match["flavour"] == "devel" else None,
        )
    if match := _TORCH.search(text):
        cuda = pair(match["cuda"])
        return Image(torch=match["torch"], torch_cuda=cuda, nvcc=cuda if "devel" in match["rest"] else None)
    if match := _TENSORFLOW.search(text):
        return Image(tensorflow=match["version"])
    if match := _PLAIN.search(text):
        return Image(python=pair(match["python"]) if match["python"] else None)
    return None
