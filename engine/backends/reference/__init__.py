"""The `reference` backend: plain float32 torch, which the other backends are checked against."""
