"""What every result shares: its storage, its page, and the writers of that page."""
