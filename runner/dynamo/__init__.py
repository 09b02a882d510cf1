"""The backend of `torch.compile`. The modules here import PyTorch."""
