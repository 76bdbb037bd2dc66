"""Matmul of activations with weights that stay on the device as their files hold them."""
