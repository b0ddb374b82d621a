"""The ways to a certificate."""
