"""Studies of many networks: their file, their runs, their store and their statistics."""
