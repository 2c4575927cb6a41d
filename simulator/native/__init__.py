"""Runs NumPy code on all cores: it is traced once into passes, which a few precompiled routines execute."""
