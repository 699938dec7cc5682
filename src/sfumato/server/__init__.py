"""`sfumato serve`: each API's routes are thin translations onto one `Order`, which the `Service` runs."""
