"""Tests that need the GPU plugin in their process. test_plugin.py hands each file to pytest."""
