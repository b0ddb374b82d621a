"""These names are now in `certificate`."""

from genbound._certify.certificate import PlottedBound, guarantee, guarantees_plot

__all__ = ["PlottedBound", "guarantee", "guarantees_plot"]
