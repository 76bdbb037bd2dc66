"""Sets this process up for FlashInfer's just-in-time (JIT) compiler, which takes its settings from the environment."""

import os
import shutil
import sysconfig

import torch

OLDEST_CAPABILITY = (7, 5)


def prepare_jit() -> None:
    """Call it before importing FlashInfer, which names its cache folder after the architectures as it is imported."""
    _put_ninja_on_path()
    _name_architectures()


def _put_ninja_on_path() -> None:
    """FlashInfer runs a bare `ninja`. pip puts that beside our own commands, which need not be on PATH themselves."""
    if shutil.which("ninja"):
        return
    try:
        from ninja import BIN_DIR
    except ImportError:
        return  # FlashInfer then fails its check, and the warning names ninja
    os.environ["PATH"] = os.pathsep.join(
        [os.environ.get("PATH") or os.defpath, BIN_DIR or sysconfig.get_path("scripts")]
    )


def _name_architectures() -> None:
    """By default it compiles each kernel for every visible card, and one card that is too old fails the build."""
    capabilities = {torch.cuda.get_device_capability(index) for index in range(torch.cuda.device_count())}
    if usable := [f"{major}.{minor}" for major, minor in sorted(capabilities) if (major, minor) >= OLDEST_CAPABILITY]:
        os.environ.setdefault("FLASHINFER_CUDA_ARCH_LIST", " ".join(usable))
