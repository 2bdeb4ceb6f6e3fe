"""What is stored of a run: each format, its writer, and one reader for all."""
