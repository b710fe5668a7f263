"""Counts what one step makes the device do.

counter.py     turns the log of operators (backends/csrc/operator_log.cpp) on and off
calls.py       reads that log, and knows the bytes that a call reads and writes
operations.py  decides which calls are kernels, copies and collectives
products.py    the FLOPs of matrix products, convolutions and attention
waits.py       reads the waits between streams, and the collectives
triton.py      adds the kernels that are launched past torch's dispatcher
"""
