"""What to tune: problems with call counts, from files, models, options and presets."""
