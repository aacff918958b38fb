"""The messages that we know. Rules refer to them by name.

A pattern is matched against lower-case text with single spaces, so a message may wrap. Each begins with fixed text and
repeats only boundedly, which keeps the scan of a long log fast and linear.
"""

import re

from windtunnel.diagnose.doctor.stack import Stack, Symptom

_MISSING = r": cannot open shared object file"
_UNDEFINED = r": undefined symbol: ?(?P<symbol>\w{1,200})"
_NVIDIA_LIBRARY = r"(?:cudnn|cublas|cusparse|cusolver|cufft|curand|cudart|cupti|nccl|nvjitlink|nvrtc|nvshmem)"
_ARCHITECTURES = r"(?P<list>(?:(?:sm|compute)_\d{2,3}[af]?[ ,']{0,4}){1,40})"
_NAME = r"(?P<name>[\w ().-]{2,60}?)"

_WORDINGS = {
    "driver_too_old": [r"driver on your system is too old(?: \(found version (?P<code>\d{4,5})\))?"],
    "driver_insufficient": [r"cuda driver version is insufficient", r"cudaerrorinsufficientdriver"],
    "container_needs_driver": [r"unsatisfied condition: cuda ?>= ?(?P<cuda>\d{1,2}\.\d)"],
    "ptx_too_new": [
        r"provided ptx was compiled with an unsupported toolchain",
        r"cuda_error_unsupported_ptx_version",
        r"triton error \[cuda\]: device kernel image is invalid",
    ],
    "forward_compatibility": [r"forward compatibility was attempted on non supported hw"],
    "driver_mismatch": [
        r"driver/library version mismatch",
        r"unsupported display driver / cuda driver combination",
        r"cuda_error_system_driver_mismatch",
        r"api mismatch: the client has the version [\d.]{3,12}",
        r"kernel version [\d.]{3,12} does not match dso version [\d.]{3,12}",
    ],
    "no_driver": [
        r"found no nvidia driver on your system",
        r"communicate with the nvidia driver",
        r"driver not loaded",
        r"nvml shared library not found",
        r"find libnvidia-ml\.so library in your system",
        r"libnvidia-ml\.so\.1" + _MISSING,
    ],
    "no_driver_listed": [r"nvidia driver version ?: could not collect"],
    "no_libcuda": [r"libcuda\.so\.1(?<!dlerror: libcuda\.so\.1)" + _MISSING],
    "no_libcuda_link": [r"libcuda\.so" + _MISSING, r"libcuda\.so cannot (?:be )?found", r"cannot find -lcuda\b"],
    "stub_driver": [r"cuda driver is a stub library"],
    "no_device": [
        r"no cuda-capable device is detected",
        r"no cuda gpus are available",
        r"cuda driver initialization failed",
        r"cuda unknown error",
        r"unexpected error from cudagetdevicecount\(\)",
        r"no devices were found",
    ],
    "no_fabric_manager": [r"system not yet initialized"],
    "no_container_runtime": [r"could not select device driver .{0,10} with capabilities"],
    "nvml_refused": [r"failed to initialize nvml: (?:unknown error|insufficient permissions)"],
    "gpu_lost": [r"gpu is lost", r"gpu has fallen off the bus", r"unable to determine the device handle for gpu"],
    "no_kernel_image": [r"no kernel image is available for execution", r"cuda_error_no_binary_for_gpu"],
    "gpu_refused": [r"with cuda capability sm_(?P<sm>\d{2,3}) is not compatible"],
    "gpu_found": [
        rf"found gpu ?\d{{1,2}} {_NAME} which is of (?:cuda|compute) capability (?:\(cc\) )?(?P<cc>\d{{1,2}}\.\d)"
    ],
    "gpu_described": [r"is compute capability sm_(?P<sm>\d{2,3})\W"],
    "gpu_too_old": [r"pytorch no longer supports this gpu because it is too old"],
    "no_kernels_for_gpu": [
        r"does not include kernels for this gpu",
        r"following list shows the ccs this version",
        r"current pytorch install supports cuda capabilities",
    ],
    "capability_range": [
        r"supported by this version of pytorch is \((?P<low>\d{1,2}\.\d)\) - \((?P<high>\d{1,2}\.\d)\)"
    ],
    "architecture_list": [
        rf"supports cuda capabilities {_ARCHITECTURES}\.",
        rf"get_arch_list\(\)[ ):=]{{0,5}}{_ARCHITECTURES}(?<= )(?![sc])\w",
        rf"\['{_ARCHITECTURES}\]",
    ],
    "built_without_cuda": [r"torch not compiled with cuda enabled"],
    "torch_absent": [r"no module named '?torch'?(?= |$)"],
    "pip_found_nothing": [
        r"satisfies the requirement torch(?P<specifier>[=<>~]=[\w.+*]{1,40})? (?:\(from [^)]{1,80}\) )?\(from versions",
        r"there is no version of torch(?P<specifier>==[\w.+*]{1,40})",
        r"no matching distribution found for torch(?P<specifier>[=<>~]=[\w.+*]{1,40})?(?= )",
    ],
    "pip_index": [r"looking in indexes: https?://[\w.-]{1,60}/whl/cu\d{2,3}(?= )"],
    "image_not_found": [
        r"manifest for (?P<image>[\w./:-]{1,30}?cuda:[\w.-]{1,60}) not found",
        r"docker\.io/(?P<image>nvidia/cuda:[\w.-]{1,60}): not found",
    ],
    "companion_broken": [
        r"pytorch and (?P<package>torchvision|torchaudio|torch_\w{1,20}) were compiled with different cuda",
        r"operator (?P<package>torchvision)::\w{1,30}(?<=\w) does not exist",
        r"no such operator (?P<package>torchvision|torchaudio)::\w{1,30}",
        r"could not run '(?P<package>torchvision)::\w{1,30}' with arguments from the 'cuda' backend",
        r"load custom c\+\+ ops\. this can happen if your pytorch and (?P<package>torchvision)",
        r"module '(?P<package>torchvision)' has no attribute 'extension'",
        r"(?P<package>torchvision|torchaudio)[\w/.-]{0,80}(?<!/image)\.so" + _UNDEFINED,
        (
            r"(?P<package>torchvision|torchaudio) [\w.+]{1,30} requires "
            r"torch==[\w.+]{1,30}, but you have torch [\w.+]{1,30}"
        ),
        r"could not load this library: \S{0,200}(?P<package>torchvision|torchaudio)[\w/.-]{0,60}",
    ],
    "extension_broken": [
        (
            r"\.so(?<!torchvision/image\.so): undefined symbol: ?"
            r"(?P<symbol>(?:_zn?k?(?:2at|3c10|5torch|6caffe2)|aoti_torch|torch_)\w{1,200})"
        ),
        r"libtorch_cuda_(?:cu|cpp)\.so" + _MISSING,
    ],
    "image_extension_broken": [r"failed to load image python extension"],
    "bitsandbytes_broken": [r"cuda setup failed despite (?:gpu|cuda) being available"],
    "isolated_build": [r"getting requirements to build (?:wheel|editable)(?: did not run|:? \.{0,3} ?error)"],
    "glibc_too_old": [r"version .glibc_2\.\d{1,2}' not found"],
    "libstdcxx_too_old": [r"version .(?:glibcxx|cxxabi)_[\d.]{3,8}' not found"],
    "windows_dll": [r"\[winerror (?:126|1114)\].{0,300}?torch\\{1,2}lib\\{1,2}\w{1,40}\.dll"],
    "xformers_broken": [r"xformers can't load c\+\+/cuda extensions"],
    "mkl_broken": [r"undefined symbol: ijit_notifyevent"],
    "numpy_abi": [
        r"compiled using numpy 1\.x cannot be run in numpy 2",
        r"_array_api not found",
        r"numpy\.dtype size changed, may indicate binary incompatibility\. expected 96 from c header, got 88",
    ],
    "numpy_unavailable": [r"runtimeerror: numpy is not available"],
    "library_clash": [
        (
            r"(?P<library>cudnn) version incompatibility: pytorch was compiled against \([\d, ]{5,12}\) but [a-z "
            r"]{5,30}\([\d, ]{5,12}\)"
        ),
        r"(?P<library>cudnn) version (?:incompatibility|mismatch)",
        r"loaded runtime (?P<library>cudnn) library: [\d.]{1,12} but source was compiled with: [\d.]{1,12}\d",
        r"cudnn_status_sublibrary_version_mismatch",
        rf"undefined symbol: ?_{{0,2}}(?P<library>{_NVIDIA_LIBRARY})\w{{1,80}}",
        rf"lib(?P<library>{_NVIDIA_LIBRARY})[\w.]{{1,50}} ?: ?undefined symbol: ?\w{{1,200}}",
        r"libc10_cuda\.so: undefined symbol: ?cuda\w{1,80}",
        rf"not defined in file lib(?P<library>{_NVIDIA_LIBRARY})[\w.]{{1,40}} with link time reference",
        rf"version .lib(?P<library>{_NVIDIA_LIBRARY})[\w.]{{1,40}}' not found",
    ],
    "library_missing": [
        rf"(?:error|libraries): (?<!dlerror: )(?P<file>lib{_NVIDIA_LIBRARY}\w{{0,30}}\.so[\d.]{{0,8}}){_MISSING}",
        r"unable to load any of \{(?P<file>libcudnn\w{0,30}\.so\.\d)",
        r"could not (?:locate|load library) (?P<file>cu(?:dnn|blas)\w{1,30}\.dll)",
        r"library (?P<file>(?:lib)?cublas[\w.]{1,20}) is not found or cannot be loaded",
    ],
    "nvcc_refused": [
        (
            r"detected cuda version \((?P<nvcc>\d{1,2}\.\d)\) mismatches the version that was used to compile "
            r"pytorch \((?P<torch>\d{1,2}\.\d)\)"
        ),
        (
            r"mismatches the version that was used to compile pytorch.{0,80}?, '(?P<nvcc>\d{1,2}\.\d)', "
            r"'(?P<torch>\d{1,2}\.\d)'"
        ),
        (
            r"installed cuda version (?P<nvcc>\d{1,2}\.\d) does not match the version torch was compiled with "
            r"(?P<torch>\d{1,2}\.\d),? unable"
        ),
        r"mismatches the version that was used to compile",
        r"cuda extensions are being compiled with a version of cuda that does not match",
    ],
    "nvcc_minor_differs": [
        (
            r"detected cuda version \((?P<nvcc>\d{1,2}\.\d)\) has a minor version mismatch with the version that "
            r"was used to compile pytorch \((?P<torch>\d{1,2}\.\d)\)"
        )
    ],
    "nvcc_too_old": [
        r"unsupported gpu architecture 'compute_\d{2,3}[af]?'",
        r"flashattention is only supported on cuda [\d.]{2,5} and above",
    ],
    "nvcc_missing": [
        r"cuda_home environment variable is not set",
        r"cuda_home does not exist, unable to compile",
        r"no such file or directory: '\S{0,200}/nvcc'",
    ],
    "compiler_too_new": [r"unsupported gnu version", r"greater than the maximum required version by cuda"],
    "flash_attn_abi": [
        r"flash_attn[\w/.-]{0,80}\.so" + _UNDEFINED,
        r"dll load failed while importing flash_attn_\w{1,10}",
    ],
    "flash_attn_gpu": [
        r"flashattention only supports (?:ampere|turing) gpus or newer",
        r"expected is_sm\d[\w |]{1,40} to be true",
    ],
    "flash_attn_skipped": [r"fa2 is only supported on devices with compute capability >= ?8"],
    "no_builtin_flash": [r"torch was not compiled with flash attention"],
    "sdp_kernel_deprecated": [r"sdp_kernel\(\)`? is deprecated"],
    "no_bfloat16": [r"bfloat16 is only supported on gpus with", r"cuda device does not support bfloat16"],
    "triton_missing": [r"cannot find a working triton installation"],
    "triton_broken": [r"cannot import name '\w{1,40}' from 'triton[\w.]{0,40}'"],
    "triton_gpu": [r"too old to be supported by the triton gpu compiler"],
    "no_c_compiler": [r"failed to find c compiler"],
    "nccl_failed": [r"nccl(?:systemerror|unhandledcudaerror|internalerror)", r"unhandled (?:system|cuda) error"],
    "tensorflow_skipped_gpu": [r"cannot dlopen some gpu libraries"],
    "tensorflow_missing_library": [
        r"could not load dynamic library '(?P<file>(?:lib)?cu(?:dart|dnn|blas|solver|sparse|fft|rand)[\w.]{1,30})'"
    ],
    "old_mig_name": [r"mig-gpu-[\w*-]{1,40}/\d{1,2}/\d{1,2}"],
    "unknown_device": [r"device error: \S{0,80} ?unknown device"],
    "ecc_error": [r"uncorrectable (?:ecc|nvlink) error"],
    "gpu_taken": [r"busy or unavailable"],
    "library_failed": [
        r"cu(?:dnn|blas)_status_(?:not_initialized|internal_error|execution_failed)",
        r"unable to find (?:an engine to execute|a valid cudnn algorithm)",
    ],
    "bad_kernel_input": [r"device-side assert triggered", r"an illegal memory access was encountered"],
    "no_such_device": [r"invalid device ordinal"],
    "forked": [r"cannot re-initialize cuda in forked subprocess"],
    "out_of_memory": [
        r"out of memory",
        r"resource_?exhausted",
        r"\[winerror 1455\]",
        r"nvml_success == r internal assert failed",
    ],
}
_PATTERNS = {name: [re.compile(wording) for wording in wordings] for name, wordings in _WORDINGS.items()}
_EVIDENCE_CHARACTERS = 160


def find_symptoms(stack: Stack, text: str) -> None:
    """Record the first sighting of each known message."""
    # One character for one, so that a match's place in the lower-case text is its place in the original.
    flat = " ".join(text.split()).encode("ascii", "replace").decode() + " "
    lowered = flat.lower()
    for name, patterns in _PATTERNS.items():
        if name in stack.symptoms:
            continue
        if match := next(filter(None, (pattern.search(lowered) for pattern in patterns)), None):
            values = {group: flat[slice(*match.span(group))] for group, value in match.groupdict().items() if value}
            evidence = flat[slice(*match.span())]
            shown = evidence if len(evidence) <= _EVIDENCE_CHARACTERS else evidence[:_EVIDENCE_CHARACTERS] + "..."
            stack.symptoms[name] = Symptom(shown, values)
