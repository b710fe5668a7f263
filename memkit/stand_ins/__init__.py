"""What takes the place of attention packages that need a GPU toolchain, on the null device.

They allocate and save what the real ones do, and compute nothing. worker/extensions.py makes them
importable under the real names, inside a command's processes and nowhere else.
"""
