"""An opened model, and its forward pass in operations that every backend implements."""

from engine.model.loader import Model, fetch_model, open_model

__all__ = ["Model", "fetch_model", "open_model"]
