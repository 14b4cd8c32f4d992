"""What a model, a server and a request ask for, resolved into checked settings."""
