"""Answers a file of rows: `jobs` reads them, a `Worker` answers them, and `results` keeps the answers."""
