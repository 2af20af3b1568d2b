"""Measuring tools that know nothing of activations."""
