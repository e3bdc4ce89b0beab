"""Lets tools that expect a setup.py install the package; the metadata is in pyproject.toml."""

from setuptools import setup

setup()
