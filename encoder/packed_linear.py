"""Runs a module's float32 matmuls in oneDNN, which torch ships with.

By default torch gives them to MKL, which leaves AVX-512 unused on AMD's CPUs, and repacks the weights in every call.
"""

import torch

_TYPICAL_ROWS = 1024  # only a hint for the layout


class PackedLinear(torch.nn.Module):
    def __init__(self, linear: torch.nn.Linear) -> None:
        super().__init__()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), _TYPICAL_ROWS)
        self.bias = linear.bias

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        product: torch.Tensor = torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, "none", [], "")
        return product


def pack_linears(module: torch.nn.Module) -> None:
    """For a float32 module on the CPU. It does nothing on other processors than x86."""
    has_onednn = torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
    if not (has_onednn and torch.backends.cpu.get_cpu_capability().startswith("AVX")):
        return
    for name, child in list(module.named_children()):
        if type(child) is torch.nn.Linear:
            setattr(module, name, PackedLinear(child))
        else:
            pack_linears(child)
