"""Triton kernels and CUDA graphs. Triton is imported only once a GPU asks for one of them."""
