"""MLA's weights as its expanded form needs them on the CPU."""

from engine.weights import formats
from engine.weights.tensor import Tensor


def key_expansion(k_b: Tensor, v_b: Tensor) -> Tensor:
    """What makes each head's key from a latent, which is the transpose of `k_b`.

    Blocks cannot be turned. In a quantised model the result is rounded to Q8_0, as 16 bits would multiply at a third of
    the speed.
    """
    if v_b.format in formats.FLOAT_FORMATS:
        return k_b.transpose()

    def read(head: int) -> formats.Bytes:
        return formats.from_floats("Q8_0", k_b.floats(head).T.copy())

    return Tensor("Q8_0", k_b.count, k_b.columns, k_b.rows, read, extents=k_b.whole_extents)


def longest_absorbed_chunk(k_b: Tensor, v_b: Tensor) -> int:
    """Up to this many tokens, the products that their queries would save do not pay for expanding a position."""
    latent, expanded = k_b.rows, k_b.columns + v_b.rows
    return latent * expanded // max(2 * latent - expanded, 1)
