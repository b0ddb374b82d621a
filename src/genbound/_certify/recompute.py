"""These names are now in `proving`."""

from genbound._certify.proving import open_surrogate, verify_certificate

__all__ = ["open_surrogate", "verify_certificate"]
