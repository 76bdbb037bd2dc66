"""ktserve's gateway: HTTP dialects and text."""
