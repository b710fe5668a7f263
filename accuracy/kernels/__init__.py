"""Fits memkit/timing/curves.toml to public tables of kernels' times, and tests it on another."""
