"""One denoising step: a plan on the CPU, and a program on the device."""
