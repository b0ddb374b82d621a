"""Old names, until their callers have moved."""

from genbound._certify.recipe import Arch, File

CERTIFICATE, ARTEFACTS = File.CERTIFICATE, File.ARTEFACTS
TREES, ESTIMATOR, KERNEL = Arch.TREES, Arch.ESTIMATOR, Arch.KERNEL
