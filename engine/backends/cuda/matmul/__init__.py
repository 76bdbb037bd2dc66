"""Matmuls of activations with weights that stay on the device in their files' quantised formats."""
