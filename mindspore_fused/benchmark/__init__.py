"""Workloads, timing and reports, for the command line and for bench/. Not a public API."""
