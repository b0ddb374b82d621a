"""Modules, their weights' files, the built-in architectures, fixed features and backbones."""
