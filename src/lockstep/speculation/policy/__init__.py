"""Choosing each request's speculation depth from measured gains and costs. It imports no PyTorch."""
