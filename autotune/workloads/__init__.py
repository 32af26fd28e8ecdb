"""What to tune: problems with call counts, from files, options and presets."""
