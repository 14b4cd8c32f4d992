"""The likelihood of given text: offline, on the server and in lm-evaluation-harness."""
