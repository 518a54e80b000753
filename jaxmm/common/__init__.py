"""Small things that every package uses: units, progress bars and the cache on disk."""
