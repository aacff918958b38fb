"""Composite operators whose C++ asks `is_cuda()`, sent down the path that CUDA would take."""
