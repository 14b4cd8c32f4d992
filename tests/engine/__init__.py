"""Tests of an engine in this process."""
