"""Batching policy as pure logic: no I/O, no torch, and time is an argument."""
