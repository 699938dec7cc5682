"""The recipe for `mini`, the built-in model. See docs/mini.md."""
