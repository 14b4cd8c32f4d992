"""Plain facts that every layer reads: of the model, of a request's sampling, of the machine."""
