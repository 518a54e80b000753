"""What every package uses: units, progress bars, the cache on disk and the compilers' versions."""
