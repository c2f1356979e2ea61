"""Devices, replicas and hosts."""
