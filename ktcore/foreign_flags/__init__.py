"""The flags of KTransformers and llama-server, as tables that say what each becomes here."""
