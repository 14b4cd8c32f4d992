"""Commands, benchmarks, checks and the reference loops. No server imports anything here."""
