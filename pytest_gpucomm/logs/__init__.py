"""Readers for the text that people paste: nvidia-smi's tables, RDMA port listings and UCX's log."""

from pytest_gpucomm.logs.text import plain

__all__ = ["plain"]
