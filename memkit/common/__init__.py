"""What every layer needs, and what knows nothing of GPUs: sizes, words, files and errors."""
