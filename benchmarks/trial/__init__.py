"""Tries the whole cuda backend on one card in ten minutes, and writes a report. See `__main__.py`.

The command starts before the project is built. So it, `runner.py`, `privacy.py` and `build.py` import only the standard
library.
"""
