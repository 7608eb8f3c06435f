"""Tests that need the Ascend plugin in their process. test_plugin.py hands them to pytest."""
