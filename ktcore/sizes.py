"""Sizes in bytes, as messages and reports show them."""


def describe_size(nbytes: float) -> str:
    """In powers of 1024, as `--ram` and `--gpus` take them."""
    return f"{nbytes / 2**30:.1f} GB" if nbytes >= 2**30 else f"{nbytes / 2**20:.1f} MB"
