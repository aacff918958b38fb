import pytest

COLLECT_ENV = """\
Collecting environment information...
PyTorch version: {torch}
Is debug build: False
CUDA used to build PyTorch: {cuda}
ROCM used to build PyTorch: {rocm}

OS: {system}
Python version: {python} (main, Jan  1 2025, 00:00:00) [GCC 11.4.0] (64-bit runtime)
Python platform: {platform}
Is CUDA available: {available}
CUDA runtime version: {nvcc}
GPU models and configuration:
{gpus}

Nvidia driver version: {driver}
cuDNN version: Probably one of the following:
/usr/lib/x86_64-linux-gnu/libcudnn.so.8.2.0

Versions of relevant libraries:
{packages}
"""
HEALTHY = {
    "torch": "2.5.1+cu124",
    "cuda": "12.4",
    "rocm": "N/A",
    "system": "Ubuntu 22.04.4 LTS (x86_64)",
    "python": "3.11.9",
    "platform": "Linux-5.15.0-100-generic-x86_64-with-glibc2.35",
    "available": "True",
    "nvcc": "Could not collect",
    "driver": "550.90.07",
}


@pytest.fixture
def paste(doctor, tmp_path):
    def diagnose(text, *options):
        path = tmp_path / "paste.txt"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return doctor(path, *options)

    return diagnose


@pytest.fixture(scope="session")
def collect_env():
    """Writes the report of a healthy machine, with some facts changed."""

    def write(gpus=("NVIDIA A100-SXM4-80GB",), packages=(), **changes):
        return COLLECT_ENV.format(
            **HEALTHY | changes,
            gpus="\n".join(f"GPU {index}: {name}" for index, name in enumerate(gpus)),
            packages="\n".join(f"[pip3] {package}" for package in packages),
        )

    return write


@pytest.fixture(scope="session")
def smi_table():
    def write(name="NVIDIA A100-SXM4-40GB", driver="535.104.05", cuda="12.2", mig="N/A", below=""):
        return f"""\
+---------------------------------------------------------------------------------------+
| NVIDIA-SMI {driver}             Driver Version: {driver}   CUDA Version: {cuda}     |
|-----------------------------------------+----------------------+----------------------+
| GPU  Name                 Persistence-M | Bus-Id        Disp.A | Volatile Uncorr. ECC |
|=========================================+======================+======================|
|   0  {name:<30} On  | 00000000:07:00.0 Off |                    0 |
| N/A   31C    P0              52W / 400W |      4MiB / 40960MiB |      0%      Default |
|                                         |                      | {mig:>20} |
+-----------------------------------------+----------------------+----------------------+
{below}
"""

    return write
