"""What it takes to agree with the reference."""

import torch

# The largest error allowed, as a fraction of a row's root mean square. Rounding to float16 stays under a quarter of
# this, and a wrong weight, key or index is far above it.
TOLERANCE = 0.02


class Disagreement(Exception):
    pass


def random_rows(rows: int, width: int, seed: int = 0) -> torch.Tensor:
    return torch.randn(rows, width, generator=torch.Generator().manual_seed(seed))


def compare(actual: torch.Tensor, expected: torch.Tensor) -> None:
    if actual.shape != expected.shape:
        raise Disagreement(f"its result has the shape {tuple(actual.shape)}, not {tuple(expected.shape)}")
    actual = actual.cpu().float()
    if not actual.isfinite().all():
        raise Disagreement(f"its result for {len(actual)} tokens is not finite")
    # Each row has its own scale, but a narrow one that is near zero by chance is not held to that.
    squares = expected.square().mean(1)
    sizes = squares.clamp(min=float(squares.mean()) / 4).sqrt()
    error = float(((actual - expected).abs().amax(1) / sizes).max())
    if not error <= TOLERANCE:
        raise Disagreement(f"its result for {len(actual)} tokens is off by {error:.0%} of a typical value")
