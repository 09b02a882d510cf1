"""The graphs of `torch.compile`, as programs. The modules here import PyTorch."""
