"""Container images: whether the tag exists, and whether the host's driver may start it."""

from windtunnel.diagnose.doctor import tables
from windtunnel.diagnose.doctor.images import Image, parse_image
from windtunnel.diagnose.doctor.rules.common import Findings, Rule, finding
from windtunnel.diagnose.doctor.rules.driver import describe_driver, update_driver
from windtunnel.diagnose.doctor.stack import Stack
from windtunnel.diagnose.doctor.versions import dotted, pair
from windtunnel.diagnose.doctor.wheels import newest_cuda

# Sources: pytorch/builder#1811 and pytorch/pytorch#125632.
_PLAIN_CUDNN_SINCE = (12, 4)
_RELEASES_WITHOUT_CUDNN_IMAGE = ("12.4.0",)


def _tag_exists(stack: Stack) -> Findings:
    refusal = stack.seen("image_not_found")
    reference = refusal.values["image"] if refusal else stack.image
    image = parse_image(reference)
    pull = f"\ndocker pull {_nearest_tag(image)}" if image and image.cuda_release else ""
    fix = f"Take a tag from hub.docker.com/r/nvidia/cuda/tags{', most likely:' if pull else '.'}{pull}"
    if refusal:
        yield finding("error", "no-such-image", f"The registry says {refusal}.", fix)
    elif image and image.cuda_release:
        release, cudnn = image.cuda_release, image.cudnn_word
        numbered = cudnn not in (None, "cudnn")
        if (numbered and pair(release) >= _PLAIN_CUDNN_SINCE) or (cudnn and release in _RELEASES_WITHOUT_CUDNN_IMAGE):
            message = (
                f"{reference} was never published. From 12.4.1 on the tags say `cudnn`, and 12.4.0 has no such tag."
            )
            yield finding("error", "no-such-image", message, fix)
        elif release.count(".") == 1:
            message = f"NVIDIA has deleted tags with a two-part version, so {reference} is probably gone."
            yield finding("warning", "no-such-image", message, fix)


def _nearest_tag(image: Image) -> str:
    cuda = pair(image.cuda_release or "0")
    releases = [release for release in tables.cuda_releases() if release.count(".") == 2]
    release = ([release for release in releases if pair(release) == cuda] or releases)[-1]
    cudnn = image.cudnn_word and ("cudnn" if pair(release) >= _PLAIN_CUDNN_SINCE else image.cudnn_word)
    return "nvidia/cuda:" + "-".join(filter(None, (release, cudnn, image.flavour, image.system or "ubuntu22.04")))


def _may_start(stack: Stack) -> Findings:
    """NVIDIA's images declare the CUDA that they need, and the runtime refuses an older driver, even a minor behind."""
    if refusal := stack.seen("container_needs_driver"):
        needed = tables.bundled_driver(pair(refusal.values["cuda"]))
        message = f"The container runtime says {refusal}: the image asks for a newer driver than the host's."
        yield finding(
            "error", "driver-too-old", message, f"Take an older image, or else: {update_driver(stack, needed)}"
        )
        return
    image = parse_image(stack.image)
    cuda = image and (pair(image.cuda_release) if image.cuda_release else image.nvcc)
    known = newest_cuda(stack)
    needed = tables.bundled_driver(cuda) if cuda else None
    if stack.source != "planned" or not cuda or not needed:
        return
    if known is None:
        message = (
            f"{stack.image} asks for driver {needed} or newer, except on long-term branches for data-centre cards."
        )
        yield finding("info", "image-needs-driver", message)
    elif known < cuda:
        message = (
            f"{stack.image} asks for a driver of CUDA {dotted(cuda)}, and this is {describe_driver(stack)}. "
            "The container starts only on a data-centre or workstation card with a long-term driver branch."
        )
        fix = f"Take an image of CUDA {dotted(known)} or older, or else: {update_driver(stack, needed)}"
        yield finding("error" if stack.has_geforce else "warning", "driver-too-old", message, fix)


def _contents_known(stack: Stack) -> Findings:
    if stack.source == "planned" and stack.image and not parse_image(stack.image):
        fix = "Ask it:\ndocker run --rm --gpus all IMAGE python -m torch.utils.collect_env | windtunnel doctor -"
        yield finding("warning", "unknown-image", f"The tag {stack.image} does not say what the image holds.", fix)
    elif stack.source == "planned" and stack.installs_unseen and not stack.request and not stack.plans_tensorflow:
        message = "Any torch comes from a requirements file, a project or conda, which are not followed."
        yield finding("warning", "unknown-image", message, "Name the torch with --torch, such as --torch 2.5.1+cu124.")


RULES: tuple[Rule, ...] = (_tag_exists, _may_start, _contents_known)
