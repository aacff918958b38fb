"""The Python face of CUDA: `torch.cuda`, `torch.accelerator` and the methods of tensors and storages."""
