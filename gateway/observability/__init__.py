"""Prometheus metrics, the request log, and the live view's figures."""
