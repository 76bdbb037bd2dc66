"""`ktserve list`, `pull` and `rm`: the models that are kept on this machine."""
