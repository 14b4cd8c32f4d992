"""Run the real engine's GPU path with no GPU, on fake CUDA tensors of a published model's sizes."""
