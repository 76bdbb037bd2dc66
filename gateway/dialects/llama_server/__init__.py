"""llama-server's /infill, for editors."""
