"""Every private PyTorch name that Oarlock uses, each with its reason, by the part of PyTorch it is in."""
