"""Text in, replies out. It runs beside the HTTP server or the caller, and never imports PyTorch."""
