"""The `cpu` backend: the kernels of `cpp_ext`, recorded once and replayed for each step."""
