"""The backend for NVIDIA GPUs, which this package calls cards.

`startup.py` builds it, `backend.py` runs a step, and `operations.py` maps the decoder's operations to the kernels in
`attention/`, `matmul/`, `recurrence/` and `rowwise/`. A *bucket* is a number of tokens for which a CUDA graph is
captured; a shorter step is padded to it.
"""
