"""`--judge`: score answers by the likelihood that a causal model gives them."""
