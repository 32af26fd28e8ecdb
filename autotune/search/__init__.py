"""Which config to try next. Nothing here compiles or measures, so it can be replayed over recorded times."""
