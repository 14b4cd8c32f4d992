"""What a finished step adds to metrics, reports and logprobs."""
