"""What runs beside vLLM's API server: flags, checks of requests, reports and metrics."""
