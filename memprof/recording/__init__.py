"""The on-disk format: schema, writer and reader. docs/recording-format.md describes it."""
