"""What a GGUF file holds, in the terms of a Hugging Face checkpoint. Nothing here imports PyTorch."""
