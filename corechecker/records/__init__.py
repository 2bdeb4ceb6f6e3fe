"""Plain data that every layer shares. Nothing here imports the rest of corechecker."""
