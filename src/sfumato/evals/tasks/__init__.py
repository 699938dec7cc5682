"""The tasks that `mini` answers: generators of cases, each with a held-out side, and their scoring.

The generators need neither files nor torch, so that worker processes on any machine can run them.
"""
