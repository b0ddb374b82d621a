"""Plain frozen records: what the theorems read and what results store."""
