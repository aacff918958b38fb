"""The virtual GPU: a torch backend whose tensors have a size and no bytes, and which answers to the name `cuda`."""
