"""The stages after the build. Each module has a `run(trial)`, which `__main__.py` calls in a process of its own."""
