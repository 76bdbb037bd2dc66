"""Vision towers: transformers' own modules and image processors, filled from safetensors or an mmproj file."""
