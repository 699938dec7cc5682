"""Each kind of request, from its keywords to a program for the scheduler: replies, infill, edits and decisions."""
