"""Pallas (Mosaic GPU) kernels for the H100 and H200. Each works on one device's share, and has a plain twin."""
